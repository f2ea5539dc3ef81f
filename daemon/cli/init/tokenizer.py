"""A saved tokenizer's special ids, read straight from its files, since transformers takes seconds."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shardfeed.daemon.problems import InputError

USUAL_NAMES = {
    "bos": ("<bos>", "<s>", "<|begin_of_text|>", "[CLS]"),
    "eos": ("<eos>", "</s>", "<|end_of_text|>", "<|endoftext|>", "[SEP]"),
    "pad": ("<pad>", "<|padding|>", "[PAD]"),
}
_ENCODER_ROLES = {"bos": "cls", "eos": "sep", "pad": "pad"}
"""What BERT and its kin call each role."""
_MAX_FILE_BYTES = 1 << 28


@dataclass(frozen=True)
class SpecialIds:
    roles: dict[str, int]
    """The ids of "bos", "eos" and "pad", as far as the tokenizer has them."""
    names: dict[int, str]
    """The text of each special token, by id."""
    size: int | None
    """One more than the highest id, if the files give the vocabulary."""
    template: dict[str, int] = field(default_factory=dict)
    """The ids that the tokenizer puts before ("bos") and after ("eos") each text, if it puts any."""

    @property
    def separators(self) -> list[int]:
        """The special ids that could delimit documents."""
        usual = (*USUAL_NAMES["eos"], *USUAL_NAMES["bos"])
        named = [id_ for id_, name in self.names.items() if name in usual]
        return [*(self.roles[role] for role in ("eos", "bos") if role in self.roles), *named]


def read_special_ids(folder: Path) -> SpecialIds | None:
    """Return the special ids of the tokenizer in this folder, or None if there is no tokenizer."""
    try:
        return _read(folder)
    except (AttributeError, LookupError, TypeError, ValueError):
        cause = "its files are not those of a tokenizer"
        raise InputError(folder, cause, "Save it again with `save_pretrained`") from None


def _read(folder: Path) -> SpecialIds | None:
    whole, settings = _json(folder / "tokenizer.json"), _json(folder / "tokenizer_config.json")
    vocabulary = whole.get("model", {}).get("vocab") or _json(folder / "vocab.json")
    vocabulary = vocabulary or _word_pieces(folder / "vocab.txt")
    if isinstance(vocabulary, list):  # Unigram has pairs of a token and its score
        vocabulary = {token: id_ for id_, (token, _) in enumerate(vocabulary)}
    added = {int(id_): token for id_, token in settings.get("added_tokens_decoder", {}).items()}
    added |= {token["id"]: token for token in whole.get("added_tokens", [])}
    if not (vocabulary or added):
        return None
    ids = vocabulary | _json(folder / "added_tokens.json")
    ids |= {token["content"]: id_ for id_, token in added.items()}
    if not all(type(id_) is int and 0 <= id_ < 1 << 31 for id_ in ids.values()):
        raise ValueError
    names = {id_: token["content"] for id_, token in added.items() if token.get("special")}
    stated, roles = _json(folder / "special_tokens_map.json"), {}
    for role, usual in USUAL_NAMES.items():
        keys = f"{role}_token", f"{_ENCODER_ROLES[role]}_token"
        token = next(
            (file[key] for key in keys for file in (settings, stated) if file.get(key)), None
        )
        name = token["content"] if isinstance(token, dict) else token
        # An ordinary token can be spelt <s>, so a usual name counts only among the special ones.
        known = names.values() if added else ids
        name = name or next((one for one in usual if one in known), None)
        if name in ids:
            roles[role], names[ids[name]] = ids[name], name
    template, spellings = (
        _template(whole.get("post_processor")),
        {id_: name for name, id_ in ids.items()},
    )
    names |= {id_: spellings[id_] for id_ in template.values()}
    return SpecialIds(roles, names, max(ids.values()) + 1 if vocabulary else None, template)


def _template(processor: Any) -> dict[str, int]:
    """Return the first and last ids that a post-processor of tokenizer.json adds to a single text."""
    match processor:
        case {"type": "Sequence", "processors": steps}:
            return {role: id_ for step in steps for role, id_ in _template(step).items()}
        case {"cls": [_, first], "sep": [_, last]}:
            return {"bos": first, "eos": last}
        case {"type": "TemplateProcessing", "single": pieces, "special_tokens": tokens}:
            return {
                role: tokens[pieces[end]["SpecialToken"]["id"]]["ids"][end]
                for role, end in (("bos", 0), ("eos", -1))
                if "SpecialToken" in pieces[end]
            }
    return {}


def _word_pieces(path: Path) -> dict[str, int]:
    """Read the vocabulary of a WordPiece tokenizer that has no tokenizer.json: one token a line."""
    if not _is_there(path):
        return {}
    with open(path, encoding="utf-8-sig") as lines:
        return {line.rstrip("\n"): id_ for id_, line in enumerate(lines)}


def _json(path: Path) -> Any:
    if not _is_there(path):
        return {}
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as failure:
        remedy = "Save the tokenizer again with `save_pretrained`"
        raise InputError(path, f"it is not valid JSON ({failure})", remedy) from None


def _is_there(path: Path) -> bool:
    """Return whether the file exists. Refuse one that is too large to be a tokenizer's."""
    if path.is_file() and path.stat().st_size > _MAX_FILE_BYTES:
        cause = f"it passes the limit of {_MAX_FILE_BYTES >> 20} MiB for a tokenizer"
        raise InputError(path, cause, "Keep the tokenizer in a folder of its own")
    return path.is_file()
