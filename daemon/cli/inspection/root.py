"""`shardfeed inspect` of a data root. The answer comes from the store, once that is up to date."""

import json
import time
from pathlib import Path
from typing import Any

import numpy as np

from shardfeed.clients.client import Client
from shardfeed.daemon.cli.build import run_jobs
from shardfeed.daemon.cli.inspection import root_view
from shardfeed.daemon.cli.inspection.tokenizers import is_tokenizer
from shardfeed.daemon.cli.terminal import Terminal, echo
from shardfeed.daemon.config.load import load_config
from shardfeed.daemon.config.schema import Config
from shardfeed.daemon.corpus.census import Census, Lengths, RowCensus, SourceCensus, Validation
from shardfeed.daemon.corpus.holdouts import HeldOutDocuments
from shardfeed.daemon.corpus.snapshot import Corpus
from shardfeed.daemon.jobs.shards.val_sources import select_sources, source_names
from shardfeed.daemon.problems import ConfigError
from shardfeed.daemon.store.lock import RootInUseError
from shardfeed.daemon.store.objects import Store
from shardfeed.daemon.workers.heartbeat import Progress, Report
from shardfeed.protocol.errors import UnreachableError
from shardfeed.protocol.files import stamp_of
from shardfeed.protocol.objects import versions_in
from shardfeed.protocol.streams.calibration.layouts import PART_KIND, parts_of
from shardfeed.protocol.streams.calibration.stored_set import StoredSet
from shardfeed.protocol.streams.validation.format import Manifest

Plain = dict[str, Any]
_OWN_FILES = "shardfeed.toml", ".shardfeed"
_INPUTS = "tokenized/", "sets/*/", "*_tokenize.txt"
"""Text is not among these, since it needs the configuration that `init` writes."""
_POLL_SECONDS, _STARTING_SECONDS = 0.1, 10
_ROWS_AT_ONCE = 1 << 16


def is_root(path: Path) -> bool:
    """Return whether this folder is a data root. Any other must not be given a state folder."""
    if not path.is_dir():
        return False
    if any((path / name).exists() for name in _OWN_FILES):
        return True
    return any(any(path.glob(sign)) for sign in _INPUTS) and not is_tokenizer(path)


def inspect(root: Path, seq_len: int | None, *, as_json: bool) -> bool:
    """Print what the root holds. Return whether none of its inputs has an error."""
    config = load_config(root)
    status, store = _up_to_date_status(config), Store(config.state_dir)
    with Terminal() as terminal, terminal.progress_of("inspect") as progress:
        document = {
            "root": str(config.root),
            "seq_len": seq_len,
            "sources": _sources(config, store, status["corpus"]["snapshot"], seq_len, progress),
            "sets": {row["name"]: _set(store, row) for row in status["sets"] if row["snapshot"]},
        }
    if as_json:
        print(json.dumps(document, indent=2))
    else:
        root_view.show(document)
    return bool(status["healthy"])


def _up_to_date_status(config: Config) -> Plain:
    """Wait for the root's daemon to finish what it is building. If there is no daemon, build."""
    try:
        return _status_when_built(config, timeout=1 if config.socket.exists() else 0)
    except UnreachableError:
        pass
    try:
        health, sections = run_jobs(config)
    except RootInUseError as in_use:
        try:
            return _status_when_built(config, _STARTING_SECONDS)
        except UnreachableError:
            raise in_use from None
    return sections | {"healthy": not health.count("error")}


def _status_when_built(config: Config, timeout: float) -> Plain:
    """A job that keeps failing is not waited for, and neither is a file that keeps changing."""
    settled_by = time.monotonic() + config.watch.settle_seconds + 1
    with Client(config.root, timeout, autostart=False) as client, Terminal() as terminal:
        while True:
            status = client.status()
            failing = {one["job"] for one in status["problems"] if one["level"] == "error"}
            at_work = {
                name: Report(**job.get("progress", {"item": "its files"}))
                for name, job in status["jobs"].items()
                if "progress" in job
                or (job["state"] == "building" and name not in failing)
                or (job["settling"] and time.monotonic() < settled_by)
            }
            if not at_work:
                break
            terminal.show(at_work)
            time.sleep(_POLL_SECONDS)
    for problem in status["problems"]:
        echo(f"{problem['level']}: {problem['message']}", is_error=True)
    return status


def _sources(
    config: Config, store: Store, snapshot: str | None, seq_len: int | None, progress: Progress
) -> Plain:
    if snapshot is None:
        return {}
    version, validation, *_ = *versions_in(snapshot), ""
    corpus, val = Corpus.parse(store.read(f"corpus/{version}")), config.val
    if not corpus.is_indexed:
        cause = "it is false, so the daemon does not know the documents"
        remedy = "Take that line out, or use `shardfeed status` for the tokens of each source"
        raise ConfigError(config.file, cause, remedy, "shards.index")
    names = [shard.name for shard in corpus.shards]
    in_val = Manifest.parse(store.read(f"val/{validation}")).sources if validation else ()
    held_out = Validation(
        HeldOutDocuments.of_snapshot(validation, corpus).hashes(store.folder),
        {source.name: source.documents for source in in_val},
        select_sources(names, val.sources, val.exclude).shards,
        select_sources(names, val.reserved).shards,
    )
    census = Census(
        store.folder,
        corpus.shards,
        source_names(names, val.group_by),
        lambda doing, done, total: progress.begin(doing, total, done),
    )
    return {name: _source(one, seq_len) for name, one in census.take(held_out, seq_len).items()}


def _source(census: SourceCensus, seq_len: int | None) -> Plain:
    return {
        "shards": census.shards,
        "documents": census.lengths.count,
        "tokens": census.tokens,
        "duplicates": census.duplicates,
        "validation_copies": census.validation_copies,
        "lengths": _lengths(census.lengths),
        **(_rows(census.rows, seq_len) if seq_len else {}),
    }


def _rows(rows: RowCensus, seq_len: int) -> Plain:
    """Each share is None if the source has nothing to train on."""
    counts = {
        "cut_by_windows": (rows.cut_by_windows, rows.documents),
        "split_by_packing": (rows.split_by_packing, rows.documents),
        "packed_fill": (rows.packed_tokens, rows.packed_rows * (seq_len + 1)),
    }
    return {name: part / whole if whole else None for name, (part, whole) in counts.items()}


def _set(store: Store, row: Plain) -> Plain:
    """The lengths are those of the set's rows as documents, with their prefix and `eos`."""
    own = store.path(f"calibration/{row['snapshot']}")
    paths = [own, *(store.path(f"{PART_KIND}/{part}") for part in parts_of(own))]
    stored, lengths = StoredSet(*[(path, stamp_of(Path(path).stat())) for path in paths]), Lengths()
    for rows, _, _ in stored.texts(_ROWS_AT_ONCE):
        lengths.add(stored.locate(rows, np.zeros(len(rows), np.uint8), stored.trailer)[1])
    return {
        "samples": lengths.count,
        "tokens": lengths.total,
        "width": stored.trailer.width,
        "lengths": _lengths(lengths),
    }


def _lengths(lengths: Lengths) -> Plain:
    return {
        "mean": lengths.total / (lengths.count or 1),
        "longest": lengths.longest,
        "histogram": [
            {"from": least, "to": most, "count": count} for least, most, count in lengths.buckets()
        ],
    }
