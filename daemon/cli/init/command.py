"""The course of `shardfeed init`: gather the choices, write the file, and say what was chosen."""

import os
from collections.abc import Iterator
from pathlib import Path

from shardfeed.daemon.cli.init.document import Choice, as_lines, as_toml
from shardfeed.daemon.cli.init.folder import find_folder, list_shards, read_contents
from shardfeed.daemon.cli.init.saved_tokenizer import save_tokenizer
from shardfeed.daemon.cli.init.sets import calibration_choices, has_sets
from shardfeed.daemon.cli.init.shards import (
    ExaminedShard,
    examine_heads,
    examine_shard,
    position_choices,
    shard_choices,
)
from shardfeed.daemon.cli.init.text import text_val_choices, tokenizer_choices
from shardfeed.daemon.cli.init.tokenizer import SpecialIds, read_special_ids
from shardfeed.daemon.cli.init.val import val_choices
from shardfeed.daemon.cli.terminal import echo, passed_over_lines
from shardfeed.daemon.config.load import load_config
from shardfeed.daemon.config.schema import CONFIG_NAME, Config
from shardfeed.daemon.jobs.calibration.parts.job import PartsJob
from shardfeed.daemon.jobs.calibration.parts.names import parts_by_set
from shardfeed.daemon.jobs.shards.contents.layout import NotAShardError
from shardfeed.daemon.jobs.shards.contents.separator_position import first_of_each_series
from shardfeed.daemon.jobs.shards.folder import no_shard_warning, passed_over_status
from shardfeed.daemon.jobs.shards.repeats import without_repeats
from shardfeed.daemon.jobs.text.names import text_spec
from shardfeed.daemon.jobs.text.receipt import receipt_of_shard
from shardfeed.daemon.jobs.tokenizer.loader import load_for_command
from shardfeed.daemon.jobs.tokenizer.source import read_files
from shardfeed.daemon.problems import (
    ConfigError,
    InputChangedError,
    InputError,
    Problem,
    problem_of,
    warning,
)
from shardfeed.daemon.watching.listing import Tally
from shardfeed.daemon.watching.scan import scan
from shardfeed.protocol.text import counted, listed

_MOST_EXAMINED = 32
_SPARE_VAL_PATH = "shardfeed-val.bin"


def init(root: Path, new_tokenizer: str | None = None) -> None:
    if os.path.lexists(file := root.expanduser() / CONFIG_NAME):
        raise ConfigError(file, "it exists, and is never overwritten", "Edit it, or move it away")
    if new_tokenizer:
        file.parent.mkdir(parents=True, exist_ok=True)
    config = load_config(root)
    if new_tokenizer:
        save_tokenizer(new_tokenizer, folder := config.resolve(config.bpe.source))
        echo(f"Saved the tokenizer {new_tokenizer} in {folder}.")
    try:
        tokenizer = read_special_ids(config.resolve(config.bpe.source))
    except (InputError, OSError) as failure:
        tokenizer = None
        _warn([problem_of(failure, config.bpe.source)])
    choices = list(_choose(config, tokenizer, is_for_text=new_tokenizer is not None))
    text = as_toml(choices)
    with open(config.file, "x", encoding="utf-8") as stream:
        try:
            stream.write(text)
            stream.flush()
        except OSError:
            config.file.unlink()  # or half a file would stand in the way of the next try
            raise
    for line in as_lines(choices):
        echo(line)
    unsure = [choice.key for choice in choices if not choice.is_sure]
    echo(f"Wrote {config.file}." + (f" Check {', '.join(unsure)}." if unsure else ""))


def _choose(config: Config, tokenizer: SpecialIds | None, *, is_for_text: bool) -> Iterator[Choice]:
    """With `is_for_text`, a root that has no data yet is taken to wait for text."""
    folder, tokenizer_folder = config.resolve(config.text.dir), config.resolve(config.bpe.source)
    texts = {name: stamp.size for name, stamp in scan(text_spec(folder)).files.items()}
    sets = parts_by_set(scan(PartsJob.inputs(config)).files)
    is_raw = bool(is_for_text or texts or sets)
    files = read_files(tokenizer_folder) if is_raw and tokenizer_folder.exists() else {}
    shards = _foreign_shards(config)
    if texts and not (files or shards):
        remedy = "Run `shardfeed init ROOT --tokenizer hf:NAME`, or give that option a folder"
        raise InputError(folder, "its text needs a tokenizer, and the root has none", remedy)
    choices: dict[str, Choice] = {}
    if files:
        loaded = load_for_command(str(tokenizer_folder), files, only_bpe=False)
        choices |= {choice.key: choice for choice in tokenizer_choices(loaded)}
    if shards or not is_raw:  # the shards that are there know better than the tokenizer
        choices |= {choice.key: choice for choice in _choose_for_shards(config, tokenizer)}
    if sets:
        echo(f"Found {counted(len(sets), 'calibration set')}: {listed(sorted(sets))}.")
    if files and (texts or not shards):
        echo(f"Found {counted(len(texts), 'file')} of text in {folder}.")
        choices |= {choice.key: choice for choice in text_val_choices(folder, texts, shards)}
    if texts and shards:
        evidence = (
            "There are shards already. If they were made from this text, it must not be read too."
        )
        choices["text.dir"] = Choice("text.dir", None if files else False, evidence, is_sure=False)
    yield from choices.values()
    if tokenizer and (has_sets(config.root) or not is_raw):
        yield from calibration_choices(config.root, tokenizer)


def _foreign_shards(config: Config) -> list[str]:
    """Return the root's shards, less those that shardfeed made from text."""
    folder = config.resolve(where := find_folder(config))
    return [name for name in list_shards(config, where) if not receipt_of_shard(folder / name)]


def _choose_for_shards(config: Config, tokenizer: SpecialIds | None) -> Iterator[Choice]:
    where = find_folder(config)
    folder, contents = config.resolve(where), read_contents(config, where)
    examined, others = _examine_sample(folder, list(contents.sizes), tokenizer)
    sizes = {name: size for name, size in contents.sizes.items() if name not in others}
    names, tallies = list(sizes), contents.passed_over
    for name, what in others.items():
        tallies.setdefault(what, Tally()).add(name)
    _warn(
        [
            warning(folder / name, why, "Make it readable")
            for name, why in contents.unreadable.items()
        ]
    )
    if not (examined or tokenizer):
        cause = "it holds no shard and no tokenizer that can be read"
        if tallies and not names:
            cause = no_shard_warning(folder, tallies).cause
        raise InputError(
            folder,
            cause,
            "Put token shards there or text in ROOT/text, and run `shardfeed init` again",
        )
    echo(f"Examined {len(examined):,} of the {len(names):,} shards in {folder}.")
    for line in passed_over_lines(passed_over_status(tallies)):
        echo(line)
    if where != config.shards.dir:
        yield Choice("shards.dir", where, f"There is no {config.shards.dir}, and they are here.")
    choices = {choice.key: choice for choice in shard_choices(examined, tokenizer)}
    chosen = choices["shards.separator"].value
    separator = chosen if isinstance(chosen, int) else config.shards.separator
    heads = examine_heads(folder, examined, names, separator)
    yield from choices.values()
    yield from position_choices(heads)
    if where == "." and config.val.path in names:
        yield Choice("val.path", _SPARE_VAL_PATH, f"{config.val.path} is one of your shards.")
    yield from val_choices(sizes, heads)


def _examine_sample(
    folder: Path, names: list[str], tokenizer: SpecialIds | None
) -> tuple[list[ExaminedShard], dict[str, str]]:
    """Examine a sample of the shards. Also return what each file is that proves not to be a shard."""
    examined, others, problems = [], {}, []
    # Only the first shard of a series shows where the separators lie.
    for name in sorted(
        {*_evenly_spread(names), *_evenly_spread(sorted(first_of_each_series(names)))}
    ):
        try:
            if shard := examine_shard(folder, name, tokenizer.separators if tokenizer else ()):
                examined.append(shard)
        except NotAShardError as what:
            others[name] = str(what)
        except InputChangedError:
            problems.append(warning(folder / name, "it is changing", "Let its writer finish"))
        except (InputError, OSError) as failure:
            problems.append(problem_of(failure, folder / name))
    _warn(problems)
    return examined, others


def _evenly_spread(names: list[str]) -> list[str]:
    return names[:: max(1, -(-len(names) // _MOST_EXAMINED))]


def _warn(problems: list[Problem]) -> None:
    for problem in without_repeats(problems):
        echo(f"warning: {problem}", is_error=True)
