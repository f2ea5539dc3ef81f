"""What `init` chooses for `[calibration]`, from the tokenizer's special ids and the sets' first lines."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import dropwhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shardfeed.daemon.cli.init.document import Choice
from shardfeed.daemon.cli.init.tokenizer import USUAL_NAMES, SpecialIds
from shardfeed.daemon.config.schema import Calibration
from shardfeed.daemon.jobs.calibration.framing import ENOUGH_LINES, ORIGINAL_BOS_EOS, is_usual
from shardfeed.daemon.jobs.calibration.token_file import read_blocks
from shardfeed.daemon.problems import InputError

_TOKEN_FILES = "[!.]*_tokenize.txt"


class SetSample(NamedTuple):
    """What the first lines of a set show about the tokenizer that made them."""

    file: str
    highest: int
    """The highest id in the lines."""
    has_default_bos: bool
    first_id: int | None
    """The id that every line begins with, if there is one, and enough lines to tell."""
    last_id: int | None
    """The id that most lines end in, if there is one. Padding does not count."""


def has_sets(root: Path) -> bool:
    """Return whether the root has a set of three files. The choices here are for no other."""
    return any(root.glob(_TOKEN_FILES))


def calibration_choices(root: Path, tokenizer: SpecialIds) -> Iterator[Choice]:
    sets = _sample_sets(root)
    if reason := _reason_to_keep_defaults(sets, tokenizer):
        yield Choice("calibration.eos", None, reason, is_sure=False)
        return
    eos = _choose_eos(sets, tokenizer)
    bos, pad = (_choose_id(role, tokenizer, eos) for role in ("bos", "pad"))
    if (bos.value, eos.value) == ORIGINAL_BOS_EOS and pad.value != Calibration().pad and sets:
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
        if (bos.value, eos.value) != ORIGINAL_BOS_EOS:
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
    """Return why the sets may come from another tokenizer, or None if nothing suggests that."""
    bos, eos = ORIGINAL_BOS_EOS
    own = tokenizer.roles | tokenizer.template
    for sample in sets:
        if tokenizer.size is not None and sample.highest >= tokenizer.size:
            return (
                f"{sample.file} has ids that the tokenizer lacks, so the sets come from another. "
                f"Unless its bos is {bos} and its eos is {eos}, set bos, eos and pad from that one."
            )
        ends_in_other_special = sample.last_id != eos and sample.last_id in tokenizer.names
        fits_defaults = sample.has_default_bos and not ends_in_other_special
        is_other = own.get("bos") != bos or (own.get("eos") != eos and _is_eos(eos, tokenizer))
        if fits_defaults and is_other:
            return (
                f"The lines of {sample.file} begin with {bos}, so they fit the defaults, bos {bos} "
                f"and eos {eos}. If the sets are of this tokenizer, set bos, eos and pad from it."
            )
    return None


def _is_eos(id_: int, tokenizer: SpecialIds) -> bool:
    return tokenizer.names.get(id_) in USUAL_NAMES["eos"]


def _choose_eos(sets: list[SetSample], tokenizer: SpecialIds) -> Choice:
    """Choose eos. The best evidence is what ends the sets' lines, then the template, then `eos_token`."""
    choice = _choose_id("eos", tokenizer, None)
    has_original_ids = (
        _choose_id("bos", tokenizer, choice).value,
        choice.value,
    ) == ORIGINAL_BOS_EOS
    for sample in [] if has_original_ids else sets:
        last = sample.last_id
        if last is not None and last in tokenizer.names and last != choice.value:
            evidence = (
                f"{choice.evidence} But the lines of {sample.file} end in {tokenizer.names[last]}."
            )
            return Choice(choice.key, last, evidence, is_sure=False)
    return choice


def _choose_id(role: str, tokenizer: SpecialIds, stand_in: Choice | None) -> Choice:
    """Choose bos, eos or pad from the tokenizer alone. If it has no such token, use `stand_in`."""
    key, names = f"calibration.{role}", tokenizer.names
    if (id_ := tokenizer.template.get(role)) is not None:
        verb = "begins" if role == "bos" else "ends"
        return Choice(key, id_, f"The tokenizer {verb} each text with {names[id_]}.")
    if (id_ := tokenizer.roles.get(role)) is not None:
        return Choice(key, id_, f"The tokenizer's {role} token is {names[id_]}.")
    if stand_in and stand_in.value is not None:
        return Choice(key, stand_in.value, f"The tokenizer has no {role} token, so eos stands in.")
    return Choice(key, None, f"The tokenizer has no {role} token.", is_sure=False)


def _sample_sets(root: Path) -> list[SetSample]:
    """Sample each set. A file that cannot be read is passed over, since `build` will report it."""
    samples = []
    for path in sorted(root.glob(_TOKEN_FILES)):
        with suppress(InputError, OSError):
            if path.is_file() and (lines := _first_lines(path)):
                samples.append(_sample(path.name, lines))
    return samples


def _first_lines(path: Path) -> list[list[int]]:
    with closing(read_blocks(path, lambda _: None)) as blocks:
        block = next(blocks, None)
    lines = np.split(block.ids, np.cumsum(block.lengths)) if block else []
    return [line.tolist() for line in lines if len(line)]


def _sample(file: str, lines: list[list[int]]) -> SetSample:
    highest, bos = max(map(max, lines)), ORIGINAL_BOS_EOS[0]
    if len(set(map(len, lines))) == 1:
        lines = list(filter(None, map(_without_runs, lines))) or lines
    firsts, lasts = (Counter(line[end] for line in lines) for end in (0, -1))
    (first, _), (last, endings) = firsts.most_common(1)[0], lasts.most_common(1)[0]
    return SetSample(
        file,
        highest,
        is_usual(firsts[bos], len(lines)),
        first if firsts[first] == len(lines) >= ENOUGH_LINES else None,
        last if is_usual(endings, len(lines)) else None,
    )


def _without_runs(line: list[int]) -> list[int]:
    """Return the line without any run of one id at either end, which is taken for padding."""
    for _ in range(2):
        if len(line) > 1 and line[0] == line[1]:
            line = list(dropwhile(line[0].__eq__, line))
        line = line[::-1]
    return line
