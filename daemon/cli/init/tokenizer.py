"""A saved tokenizer's special ids, read from its files, and what they suggest for the sets."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shardfeed.daemon.cli.init.document import Choice
from shardfeed.daemon.cli.init.sets import SetSample, sample_sets
from shardfeed.daemon.config.schema import Calibration
from shardfeed.daemon.jobs.calibration.framing import SCRIPT_IDS
from shardfeed.daemon.problems import InputError

_USUAL_NAMES = {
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
    """Whichever of bos, eos and pad it has."""
    names: dict[int, str]
    """Of all its special tokens."""
    size: int | None
    """One more than its highest id, if the files give the vocabulary."""
    template: dict[str, int] = field(default_factory=dict)
    """Under bos and eos, the ids that it puts before and after each text, where it puts any."""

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
        cause = "its files are not those of a tokenizer"
        raise InputError(folder, cause, "Save it again with `save_pretrained`") from None


def calibration_choices(root: Path, tokenizer: SpecialIds) -> Iterator[Choice]:
    sets = sample_sets(root)
    if reason := _reason_to_keep_defaults(sets, tokenizer):
        yield Choice("calibration.eos", None, reason, is_sure=False)
        return
    eos = _eos(sets, tokenizer)
    bos, pad = (_role(role, tokenizer, eos) for role in ("bos", "pad"))
    if (bos.value, eos.value) == SCRIPT_IDS and pad.value != Calibration().pad and sets:
        pad = Choice(pad.key, None, "Another pad would change the rows of the sets that are here.")
    for sample in sets:
        first = sample.first_id
        if first is not None and first not in tokenizer.names:
            evidence = (
                f"{bos.evidence} But every line of {sample.file} begins with {first}. If that is "
                "the bos of another tokenizer, set bos, eos and pad from that one."
            )
            bos = bos._replace(evidence=evidence, is_sure=False)
            break
    yield from (bos, eos, pad)
    for key in ("query_prefix", "doc_prefix"):
        default = getattr(Calibration(), key)
        if (bos.value, eos.value) != SCRIPT_IDS:
            evidence = (
                "Queries and documents both begin as the set's lines do, with bos or with nothing. "
                "If the student marks its roles, give the ids that its rows begin with."
            )
            yield Choice(f"calibration.{key}", None, evidence, is_sure=False)
        elif not all(id_ in tokenizer.names for id_ in default):
            evidence = (
                f"Beside this bos and eos the default is {default}, which may be for another "
                "tokenizer. Give the ids that the student's rows begin with."
            )
            yield Choice(f"calibration.{key}", None, evidence, is_sure=False)


def _reason_to_keep_defaults(sets: list[SetSample], tokenizer: SpecialIds) -> str | None:
    """Why the tokenizer's ids may not be those of the sets, if they may not."""
    bos, eos = SCRIPT_IDS
    own = tokenizer.roles | tokenizer.template
    for sample in sets:
        if tokenizer.size is not None and sample.highest >= tokenizer.size:
            return (
                f"{sample.file} has ids that the tokenizer lacks, so the sets come from another. "
                f"Unless its bos is {bos} and its eos is {eos}, set bos, eos and pad from that one."
            )
        fits_defaults = sample.has_default_bos and sample.last_id not in tokenizer.names.keys() - {
            eos
        }
        is_other = own.get("bos") != bos or (own.get("eos") != eos and _is_eos(eos, tokenizer))
        if fits_defaults and is_other:
            return (
                f"The lines of {sample.file} begin with {bos}, so they fit the defaults, bos {bos} "
                f"and eos {eos}. If the sets are of this tokenizer, set bos, eos and pad from it."
            )
    return None


def _is_eos(id_: int, tokenizer: SpecialIds) -> bool:
    return tokenizer.names.get(id_) in _USUAL_NAMES["eos"]


def _eos(sets: list[SetSample], tokenizer: SpecialIds) -> Choice:
    """What ends the sets' lines is the best evidence, then the template, and then eos_token."""
    choice = _role("eos", tokenizer, None)
    has_script_ids = (_role("bos", tokenizer, choice).value, choice.value) == SCRIPT_IDS
    for sample in [] if has_script_ids else sets:
        last = sample.last_id
        if last is not None and last in tokenizer.names and last != choice.value:
            evidence = (
                f"{choice.evidence} But the lines of {sample.file} end in {tokenizer.names[last]}."
            )
            return Choice(choice.key, last, evidence, is_sure=False)
    return choice


def _role(role: str, tokenizer: SpecialIds, stand_in: Choice | None) -> Choice:
    key, names = f"calibration.{role}", tokenizer.names
    if (id_ := tokenizer.template.get(role)) is not None:
        verb = "begins" if role == "bos" else "ends"
        return Choice(key, id_, f"The tokenizer {verb} each text with {names[id_]}.")
    if (id_ := tokenizer.roles.get(role)) is not None:
        return Choice(key, id_, f"The tokenizer's {role} token is {names[id_]}.")
    if stand_in and stand_in.value is not None:
        return Choice(key, stand_in.value, f"The tokenizer has no {role} token, so eos stands in.")
    return Choice(key, None, f"The tokenizer has no {role} token.", is_sure=False)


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
    for role, usual in _USUAL_NAMES.items():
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
    """The first and last ids that a post-processor of tokenizer.json adds to a single text."""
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
    """The vocabulary of a WordPiece tokenizer that has no tokenizer.json: one token a line."""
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
    """A file that is too large to be a tokenizer's is refused."""
    if path.is_file() and path.stat().st_size > _MAX_FILE_BYTES:
        cause = f"it passes the limit of {_MAX_FILE_BYTES >> 20} MiB for a tokenizer"
        raise InputError(path, cause, "Keep the tokenizer in a folder of its own")
    return path.is_file()
