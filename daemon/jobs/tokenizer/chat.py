"""Conversations to ids, by the tokenizer's chat template, with a loss mask that counts only the replies.

A template may mark its replies with `{% generation %}`. Most do not, and many render an earlier turn
differently once a later one follows. So each reply is found in the whole conversation: that is rendered
once more, with a placeholder for the reply, and the reply is what the two renderings do not share.
"""

import functools
import re
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from shardfeed.daemon.jobs.tokenizer.encoding import backend_of
from shardfeed.daemon.jobs.tokenizer.pipeline import Pipeline
from shardfeed.daemon.jobs.tokenizer.source import first_line
from shardfeed.protocol.streams.documents import Flags

MAX_MESSAGES = 2048
Message = dict[str, Any]
Span = tuple[int, int]
_ASSISTANT = "assistant"
_USUAL_ROLES = "system", "user", _ASSISTANT, "tool"
_GENERATION_MARK = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
# Unicode keeps these two characters for a program's own use.
_PLACEHOLDER = "\ufdd1"
_BREAK = "\ufdd2"
"""This goes within the spelling of a special token that a message holds, so that it stays text."""
_WRITE_MESSAGES = 'Write each message as {"role": "user", "content": "..."}'
_MARK_THE_REPLIES = (
    "Put {% generation %} and {% endgeneration %} around the assistant's turns in the template"
)


class ConversationError(Exception):
    """A conversation cannot be tokenized. The arguments are the cause and the remedy."""


class Rendered(NamedTuple):
    text: str
    replies: list[Span]
    """The characters of each reply, together with those that end its turn."""


class Chat:
    """A chat template. `variables` are the special tokens that it may name, such as `eos_token`."""

    def __init__(
        self, pipeline: Pipeline, template: str | None, variables: Mapping[str, Any]
    ) -> None:
        self._description, self._template, self._variables = (
            pipeline.description,
            template,
            variables,
        )
        special = [one["content"] for one in self._description["added_tokens"] if one["special"]]
        self._spellings = tuple(sorted(special, key=len, reverse=True))
        self._special = re.compile("|".join(map(re.escape, self._spellings)) or r"(?!)")
        self._next_special = re.compile(rf"\s*(?:{self._special.pattern})")

    def render(self, messages: Sequence[object], tools: object = None) -> Rendered:
        if self._template is None:
            raise ConversationError(
                "it is a conversation, and the root's tokenizer has no chat template",
                "Save one as chat_template.jinja with the tokenizer, or use that of a chat model",
            )
        if len(messages) > MAX_MESSAGES:
            cause = f"it has {len(messages):,} messages, and the limit is {MAX_MESSAGES:,}"
            raise ConversationError(cause, "Split the conversation")
        checked = [self._checked(message, number) for number, message in enumerate(messages, 1)]
        tools = self._as_text(tools)
        has_marks = _GENERATION_MARK.search(self._template) is not None
        text, replies = self._apply(checked, tools, return_assistant_tokens_mask=has_marks)
        self._require_every_prompt(checked, tools)
        turns = [at for at, message in enumerate(checked) if message["role"] == _ASSISTANT]
        self._require_every_call(text, checked, tools)
        if not has_marks:
            replies = [self._find_reply(text, checked, at, tools) for at in turns]
        elif turns and not replies:
            raise _no_reply_error(turns[0])
        return Rendered(text, [self._with_turns_end(text, reply) for reply in replies])

    def encode(self, conversations: Sequence[Rendered]) -> list[tuple[list[int], Flags]]:
        """Return each conversation's ids, and which of them are in a reply."""
        usual = [one.text for one in conversations if _BREAK not in one.text]
        encodings = iter(
            self._backend.encode_batch(usual, add_special_tokens=False) if usual else ()
        )
        results = []
        for text, replies in conversations:
            if _BREAK in text:
                encoding = self._backend_for_breaks.encode(text, add_special_tokens=False)
            else:
                encoding = next(encodings)
            offsets = np.fromiter(chain.from_iterable(encoding.offsets), np.int64)
            starts, stops = offsets[::2], offsets[1::2]
            mask = np.zeros(len(starts), bool)
            for start, stop in replies:
                mask[stops.searchsorted(start, side="right") : starts.searchsorted(stop)] = True
            results.append((encoding.ids, mask))
        return results

    @functools.cached_property
    def _backend(self) -> Any:
        return backend_of(self._description)

    @functools.cached_property
    def _backend_for_breaks(self) -> Any:
        """A tokenizer that first finds its special tokens, and only then removes each `_BREAK`."""
        removal = {"type": "Replace", "pattern": {"String": _BREAK}, "content": ""}
        steps = list(filter(None, [removal, self._description.get("normalizer")]))
        added = [
            token | {"normalized": False} if token["special"] else token
            for token in self._description["added_tokens"]
        ]
        normalizer = {"type": "Sequence", "normalizers": steps}
        return backend_of(self._description | {"normalizer": normalizer, "added_tokens": added})

    def _checked(self, message: object, number: int) -> Message:
        if not isinstance(message, dict) or not isinstance(role := message.get("role"), str):
            cause = f"its message {number} is {message!r:.80}, which has no role"
            raise ConversationError(cause, _WRITE_MESSAGES)
        assert self._template is not None
        if not (role in _USUAL_ROLES or re.search(f"['\"]{re.escape(role)}['\"]", self._template)):
            raise _role_error(role, number)
        content = message.get("content")
        if not (isinstance(content, str) or (content is None and message.get("tool_calls"))):
            cause = f"the content of its message {number} is {content!r:.60}, which is not a string"
            raise ConversationError(cause, _WRITE_MESSAGES)
        return {"content": ""} | dict(self._as_text(message))

    def _as_text(self, value: Any) -> Any:
        """Return a JSON value with each special token's spelling broken, and without null members.

        A table gives null to each member that a row lacks, and some templates would print that.
        """
        if isinstance(value, str):
            return self._special.sub(lambda found: found[0][0] + _BREAK + found[0][1:], value)
        if isinstance(value, dict):
            return {key: self._as_text(one) for key, one in value.items() if one is not None}
        return list(map(self._as_text, value)) if isinstance(value, list) else value

    def _apply(self, messages: list[Message], tools: object, **options: bool) -> Rendered:
        from transformers.utils.chat_template_utils import render_jinja_template

        try:
            (text,), marked = render_jinja_template(
                [messages],
                tools or None,
                chat_template=self._template,
                **self._variables,
                **options,
            )
        except (MemoryError, ImportError):
            raise
        except Exception as failure:  # a template is a program, and may raise anything
            roles = ", ".join(dict.fromkeys(message["role"] for message in messages))
            raise ConversationError(
                f"the chat template refuses this conversation, whose roles are {roles:.200} "
                f"({first_line(failure)})",
                "Give it the roles that the template has, in the order that it takes",
            ) from None
        return Rendered(text, list(marked[0]) if marked else [])

    def _require_every_prompt(self, messages: list[Message], tools: object) -> None:
        """Refuse a conversation if the template passes over one of its messages in silence."""
        marks = {
            at: f"{_PLACEHOLDER}{at}{_PLACEHOLDER}"
            for at, message in enumerate(messages)
            if message["role"] != _ASSISTANT
        }
        marked = [
            message | {"content": message["content"] + marks.get(at, "")}
            for at, message in enumerate(messages)
        ]
        text = self._apply(marked, tools).text
        for at, mark in marks.items():
            if mark not in text:
                raise _role_error(messages[at]["role"], at + 1)

    def _require_every_call(self, text: str, messages: list[Message], tools: object) -> None:
        """Refuse tool calls that the template drops. They would be trained on as empty replies."""
        calls = [at for at, message in enumerate(messages) if message.get("tool_calls")]
        without = [
            {key: one[key] for key in one if key != "tool_calls"} for one in messages if calls
        ]
        if calls and self._apply(without, tools).text == text:
            raise ConversationError(
                f"its message {calls[0] + 1} has tool_calls, which the chat template leaves out",
                "Write the calls into the message's content, or use a template that has tools",
            )

    def _find_reply(self, text: str, messages: list[Message], at: int, tools: object) -> Span:
        stand_in = {"role": _ASSISTANT, "content": _PLACEHOLDER}
        other = self._apply([*messages[:at], stand_in, *messages[at + 1 :]], tools).text
        before, *rest = other.split(_PLACEHOLDER)
        if len(rest) != 1 or not text.endswith(rest[0]):
            raise _no_reply_error(at)
        if not text.startswith(before):  # the turn opens in another way if the reply has reasoning
            before = self._apply(messages[:at], tools, add_generation_prompt=True).text
        if not text.startswith(before) or len(before) + len(rest[0]) > len(text):
            raise _no_reply_error(at)
        return len(before), len(text) - len(rest[0])

    def _with_turns_end(self, text: str, reply: Span) -> Span:
        """Return the reply together with what ends its turn, unless the template's marks include that."""
        (start, stop), closing = reply, self._closing
        own = text[start:stop]
        if own.rstrip().endswith(self._spellings) or (closing and own.endswith(closing)):
            return reply
        if closing and text.startswith(closing, stop):
            return start, stop + len(closing)
        found = self._next_special.match(text, stop)
        return start, found.end() if found else stop

    @functools.cached_property
    def _closing(self) -> str:
        """What the template puts after a last reply, as far as its first special token."""
        probe = [{"role": "user", "content": "a"}, {"role": _ASSISTANT, "content": _PLACEHOLDER}]
        try:
            rest = self._apply(probe, None).text.partition(_PLACEHOLDER)[2]
        except ConversationError:
            return ""
        found = self._special.search(rest)
        return rest[: found.end()] if found else rest.rstrip() or rest


def _role_error(role: str, number: int) -> ConversationError:
    return ConversationError(
        f"its message {number} has the role {role[:80]!r}, which the chat template lacks there",
        "Rename that role, remove the message, or use a template that has it",
    )


def _no_reply_error(at: int) -> ConversationError:
    cause = (
        f"the reply in its message {at + 1} cannot be found in what the chat template makes of it"
    )
    return ConversationError(cause, _MARK_THE_REPLIES)
