"""Which added tokens a tokenizer.json gets from the configuration beside it.

transformers reads that configuration, in all its forms. Its `tokenizer_class` also adds the tokens
that are usual for the class, such as Llama's `<s>`, even if no file names them. Those have entries
in the table, but a text that spells one stays text, as it does for tokenizer.json.
"""

import copy
from collections.abc import Iterable, Iterator
from typing import Any


def with_tokens(saved: Any, added: list[Any]) -> Any:
    """A copy of a `tokenizers.Tokenizer` with these `AddedToken`s. One that it has keeps its id."""
    tokenizer = copy.deepcopy(saved)
    tokenizer.add_tokens(added)
    return tokenizer


def with_named_tokens(saved: Any, whole: Any, named: set[str]) -> Any:
    """`saved` with those added tokens of `whole` that it has itself, or that are in `named`.

    Every token must have its id in the table. So if one would move, this gives `whole`.
    """
    added, wanted_names = whole.get_added_tokens_decoder(), named | spellings_of_added(saved)
    wanted = {id_: token for id_, token in sorted(added.items()) if token.content in wanted_names}
    if len(wanted) == len(added):
        return whole
    fewer = with_tokens(saved, list(wanted.values()))
    keeps_ids = all(fewer.token_to_id(token.content) == id_ for id_, token in wanted.items())
    return fewer if keeps_ids else whole


def spellings_of_added(tokenizer: Any) -> set[str]:
    return {token.content for token in tokenizer.get_added_tokens_decoder().values()}


def strings_in(documents: Iterable[object]) -> Iterator[str]:
    """All the keys and texts in these pieces of JSON, at any depth."""
    pending = list(documents)
    while pending:
        match pending.pop():
            case str(text):
                yield text
            case list(items):
                pending += items
            case dict(members):
                pending += [*members, *members.values()]
