"""`shardfeed tokenize`: the text job's work, done once and with no daemon, by one process or by many."""

import heapq
from collections.abc import Mapping
from pathlib import Path

from shardfeed.clients.launch import launched_world
from shardfeed.daemon.build.writers import find_open_files, open_file_warning
from shardfeed.daemon.cli.terminal import Terminal, echo
from shardfeed.daemon.config.load import load_config
from shardfeed.daemon.config.schema import Config
from shardfeed.daemon.jobs.shards.survey_stage import shards_folder, shards_spec
from shardfeed.daemon.jobs.text.names import text_of, text_spec, unread_files
from shardfeed.daemon.jobs.text.receipt import find_stale_shards, stale_shards_error
from shardfeed.daemon.jobs.text.recipe import (
    separator_error,
    shards_named_for_texts,
    text_folder,
    text_settings,
    wanted_texts,
)
from shardfeed.daemon.jobs.text.task import Recipe, Tokenized, tokenize_file
from shardfeed.daemon.jobs.tokenizer.job import tokenizer_request, tokenizer_spec
from shardfeed.daemon.jobs.tokenizer.root_tokenizer import identify
from shardfeed.daemon.problems import (
    ConfigError,
    InputChangedError,
    InputError,
    Problem,
    error,
    problem_of,
)
from shardfeed.daemon.watching.listing import Listing
from shardfeed.daemon.watching.scan import scan
from shardfeed.daemon.workers.heartbeat import Progress
from shardfeed.protocol.files import Stamp
from shardfeed.protocol.streams.world import World
from shardfeed.protocol.text import counted


def tokenize(root: Path, *, again: bool) -> bool:
    """Make the shards of this process's share of the text. Return whether there was no error."""
    config, world = load_config(root), launched_world()
    if (folder := text_folder(config)) is None:
        raise ConfigError(config.file, "it is false", "Set it to the folder of text", "text.dir")
    listing = scan(text_spec(folder))
    problems = [
        error(folder / name, why, "Make it readable") for name, why in listing.unreadable.items()
    ]
    problems += unread_files(folder, listing)
    if not (texts := wanted_texts(config, listing.files)):
        remedy = "Put .jsonl, .parquet, .arrow, .txt or .md files there, or set text.dir"
        return _report([*problems, error(folder, "it holds no text to tokenize", remedy)], config)
    if problem := separator_error(config):
        raise ConfigError(problem.file, problem.cause, problem.remedy, problem.place)
    with Terminal() as terminal, terminal.progress_of("text") as progress:
        recipe = _recipe(config, folder, progress)
        shards = shards_named_for_texts(config, scan(shards_spec(config)).files)
        separator = config.shards.separator
        stale = find_stale_shards(
            progress, recipe.shards_folder, shards, recipe.identity, separator
        )
        if stale and not (again and all(text_of(name) in listing.files for name in stale)):
            return _report([stale_shards_error(config.bpe.source, stale, listing.files)], config)
        share = _share({name: listing.files[name] for name in texts}, world)
        results = _tokenize_files(progress, recipe, share, problems)
    echo(_summary(results, world))
    return _report(problems, config)


def _recipe(config: Config, folder: Path, progress: Progress) -> Recipe:
    request, spec = tokenizer_request(config), tokenizer_spec(config)
    gates = (scan(spec) if spec else Listing()).gates
    identity = identify(progress, request)
    return Recipe(folder, shards_folder(config), text_settings(config), request, identity, gates)


def _share(files: Mapping[str, Stamp], world: World) -> dict[str, Stamp]:
    """Return this process's files. Each, from the largest down, goes to the process that has least."""
    loads, own = [(0, rank) for rank in range(world.size)], []
    for name in sorted(files, key=lambda name: -files[name].size):
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + files[name].size, rank))
        if rank == world.rank:
            own.append(name)
    return {name: files[name] for name in sorted(own)}


def _tokenize_files(
    progress: Progress, recipe: Recipe, files: Mapping[str, Stamp], problems: list[Problem]
) -> list[Tokenized]:
    """Tokenize each file, and add to `problems` for those that fail."""
    folder, results = recipe.text_folder, []
    still_open = find_open_files(progress, folder, list(files))
    done, total = 0, sum([stamp.size for stamp in files.values()])
    for name, stamp in files.items():
        try:
            if name in still_open:
                problems.append(open_file_warning(folder / name))
            else:
                results.append(tokenize_file(progress, recipe, name, stamp, done, total))
        except InputChangedError:
            problems.append(
                error(folder / name, "it changed while it was read", "Let its writer finish")
            )
        except (InputError, OSError) as failure:
            problems.append(problem_of(failure, folder / name))
        done += stamp.size
    return results


def _summary(results: list[Tokenized], world: World) -> str:
    made = [result for result in results if not result.was_done]
    documents, tokens, skipped = (
        sum([getattr(result, key) for result in made]) for key in ("documents", "tokens", "skipped")
    )
    line = f"Tokenized {counted(len(made), 'file')}: {counted(documents, 'document')}, {tokens:,} tokens."
    if skipped:
        line += f" Skipped {counted(skipped, 'empty record')}."
    if len(made) < len(results):
        line += f" Found {counted(len(results) - len(made), 'file')} done already."
    return f"Process {world.rank} of {world.size}: {line}" if world.size > 1 else line


def _report(problems: list[Problem], config: Config) -> bool:
    for problem in problems:
        echo(f"{problem.level}: {problem.named_from(config.root)}", is_error=True)
    return all(problem.level != "error" for problem in problems)
