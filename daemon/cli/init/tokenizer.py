"""A saved tokenizer's special ids, read from its JSON files, and what they suggest for the sets."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardfeed.daemon.cli.init.document import Choice
from shardfeed.daemon.config.schema import Calibration
from shardfeed.daemon.problems import InputError
from shardfeed.daemon.reading import open_text

_USUAL_NAMES = {
    "bos": ("<bos>", "<s>", "<|begin_of_text|>"),
    "eos": ("<eos>", "</s>", "<|end_of_text|>", "<|endoftext|>"),
    "pad": ("<pad>", "<|padding|>"),
}
_MAX_FILE_BYTES = 1 << 28
_SET_SAMPLE_CHARACTERS = 1 << 16


@dataclass(frozen=True)
class SpecialIds:
    roles: dict[str, int]
    """Whichever of bos, eos and pad it has."""
    names: dict[int, str]
    """Of all its special tokens."""
    size: int | None
    """One more than its highest id, if the files give the vocabulary."""

    @property
    def separators(self) -> list[int]:
        """Those that could delimit documents."""
        usual = (*_USUAL_NAMES["eos"], *_USUAL_NAMES["bos"])
        named = [id_ for id_, name in self.names.items() if name in usual]
        return [*(self.roles[role] for role in ("eos", "bos") if role in self.roles), *named]


def read_special_ids(folder: Path) -> SpecialIds | None:
    """None if there is no tokenizer. Loading it with transformers would take seconds."""
    try:
        return _read(folder)
    except (AttributeError, LookupError, TypeError, ValueError):
        cause = "its JSON files are not those of a tokenizer"
        raise InputError(folder, cause, "Save it again with `save_pretrained`") from None


def calibration_choices(root: Path, tokenizer: SpecialIds) -> Iterator[Choice]:
    if stranger := _set_of_another_tokenizer(root, tokenizer):
        evidence = (
            f"{stranger.name} has ids that the tokenizer lacks, so the sets come from another. "
            "Set bos, eos, pad and the two prefixes from that one."
        )
        yield Choice("calibration.eos", None, evidence, is_sure=False)
        return
    roles = tokenizer.roles
    for role in _USUAL_NAMES:
        if role in roles:
            evidence = f"The tokenizer's {role} token is {tokenizer.names[roles[role]]}."
            yield Choice(f"calibration.{role}", roles[role], evidence)
        elif "eos" in roles:
            evidence = f"The tokenizer has no {role} token, so its eos token stands in."
            yield Choice(f"calibration.{role}", roles["eos"], evidence)
        else:
            yield Choice(f"calibration.{role}", None, f"The tokenizer has no {role} token.", False)
    for key in ("query_prefix", "doc_prefix"):
        default = getattr(Calibration(), key)
        if roles.get("bos") != default[0] or not all(id_ in tokenizer.names for id_ in default):
            evidence = (
                f"The default, {default}, is for another tokenizer. For calibration streams, give "
                "the ids that the student's rows begin with."
            )
            yield Choice(f"calibration.{key}", None, evidence, is_sure=False)


def _read(folder: Path) -> SpecialIds | None:
    whole, settings = _json(folder / "tokenizer.json"), _json(folder / "tokenizer_config.json")
    vocabulary = whole.get("model", {}).get("vocab") or _json(folder / "vocab.json")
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
    for role, usual in _USUAL_NAMES.items():
        token = settings.get(f"{role}_token") or stated.get(f"{role}_token")
        name = token["content"] if isinstance(token, dict) else token
        # An ordinary token can be spelt <s>, so a usual name counts only among the special ones.
        known = names.values() if added else ids
        name = name or next((one for one in usual if one in known), None)
        if name in ids:
            roles[role], names[ids[name]] = ids[name], name
    return SpecialIds(roles, names, max(ids.values()) + 1 if vocabulary else None)


def _json(path: Path) -> Any:
    if not path.is_file():
        return {}
    if path.stat().st_size > _MAX_FILE_BYTES:
        cause = f"it passes the limit of {_MAX_FILE_BYTES >> 20} MiB for a tokenizer"
        raise InputError(path, cause, "Keep the tokenizer in a folder of its own")
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as failure:
        remedy = "Save the tokenizer again with `save_pretrained`"
        raise InputError(path, f"it is not valid JSON ({failure})", remedy) from None


def _set_of_another_tokenizer(root: Path, tokenizer: SpecialIds) -> Path | None:
    if tokenizer.size is None:
        return None
    for path in sorted(root.glob("[!.]*_tokenize.txt")):
        if path.is_file():
            with open(path, "rb") as file:
                start = open_text(file, errors="replace").read(_SET_SAMPLE_CHARACTERS)
            if any(int(id_) >= tokenizer.size for id_ in re.findall(r"[0-9]{1,10}", start)):
                return path
    return None
