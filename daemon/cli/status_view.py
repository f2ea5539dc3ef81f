"""`shardfeed status` as people read it. The command's `--json` prints the same facts for programs."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from typing import Any

from rich.live import Live
from rich.text import Text

from shardfeed.clients.client import Client
from shardfeed.daemon.cli.screen import Cell, Screen
from shardfeed.daemon.cli.terminal import passed_over_lines
from shardfeed.daemon.jobs.calibration.framing import Framing
from shardfeed.daemon.supervisor.runs import UNITS
from shardfeed.protocol.errors import UnreachableError
from shardfeed.protocol.text import counted, listed

Status = dict[str, Any]
_SOURCES_SHOWN, _SOURCES_WATCHED = 20, 5
_TRAINERS_SHOWN, _PASSES_SHOWN = 16, 4
_NOTABLE_WAIT = 0.1
_STYLES = {"ready": "green", "error": "red", "failing": "red", "rejected": "red"}


def show(status: Status) -> None:
    """Print the problems to standard error, and the rest to standard output."""
    errors, screen = Screen(is_error=True), Screen()
    errors.print(_problems(errors, status))
    screen.print(_overview(screen, status, _SOURCES_SHOWN))


def watch(client: Client, as_json: bool) -> None:
    """Show the status every second until Ctrl-C, and go on through a restart of the daemon.

    A terminal is redrawn. Any other output is appended to.
    """
    live = Live(auto_refresh=False) if sys.stdout.isatty() and not as_json else None
    with suppress(KeyboardInterrupt), live or nullcontext():
        while True:
            if as_json:
                print(json.dumps(_status_or_error(client)), flush=True)
            elif live:
                live.update(Text("\n").join(_watch_frame(Screen(), client)), refresh=True)
            else:
                (screen := Screen()).print(_watch_frame(screen, client))
            time.sleep(1)


def _status_or_error(client: Client) -> Status:
    try:
        return client.status()
    except UnreachableError as failure:
        return {"healthy": False, "error": str(failure)}


def _watch_frame(screen: Screen, client: Client) -> list[Text]:
    if "error" in (status := _status_or_error(client)):
        return list(screen.lines(status["error"], "red"))
    return [*_problems(screen, status), *_overview(screen, status, _SOURCES_WATCHED), Text()]


def _problems(screen: Screen, status: Status) -> Iterator[Text]:
    for problem in sorted(status["problems"], key=lambda one: one["level"] != "error"):
        level = problem["level"]
        yield from screen.lines(f"{level}: {problem['message']}", _STYLES.get(level, "yellow"))


def _overview(screen: Screen, status: Status, sources: int) -> Iterator[Text]:
    health, style = ("healthy", "green") if status["healthy"] else ("has errors", "red")
    store, corpus, age = status["store"], status["corpus"], _age(status["started"])
    daemon = f"shardfeed {status['release']}, pid {status['pid']}, up {age}"
    yield from screen.lines(f"{status['root']}: {health}, {daemon}", style)
    yield from screen.lines(
        f"Store: {store['bytes'] / 1e6:,.1f} MB in {store['objects']:,} objects"
    )
    yield from screen.lines(f"Corpus: {corpus['tokens']:,} tokens in {corpus['shards']:,} shards")
    for line in passed_over_lines(status):
        yield from screen.lines(line)
    for name, run in status["runs"].items():
        yield from _run_lines(screen, name, run)
    yield from screen.table(
        ("JOB", "STATE", "VERSION", "AGE", "DETAIL"),
        [
            (name, _state(job), job.get("version"), _age(job.get("built")), _detail(job))
            for name, job in status["jobs"].items()
        ],
    )
    yield from _sources_table(screen, status, sources)
    yield from screen.table(
        ("SET", "STATE", "SNAPSHOT", "SAMPLES", "FULL WIDTH", "WIDTH", "FRAMING", "WAITING FOR"),
        list(map(_set_row, status["sets"])),
    )
    yield from _trainers_table(screen, status["subscribers"])


def _run_lines(screen: Screen, name: str, run: Status) -> Iterator[Text]:
    ranks = counted(run["world_size"], "rank")
    if run["ranks"] < run["world_size"]:
        ranks = f"{run['ranks']:,} of {ranks}"
    served = " and ".join(
        f"{_rounded(run[unit])} {unit} at {_rounded(run[f'{unit}_per_second'])}/s"
        for unit in UNITS
        if unit in run
    )
    style = "yellow" if run["waiting"] > _NOTABLE_WAIT else ""
    yield Text()
    yield from screen.lines(
        f"Run {name}: {ranks}, {served}, waits for data {run['waiting']:.0%}", style
    )
    by_passes = sorted(run["passes"].items(), key=lambda item: -item[1])
    passes = [
        f"{source} {count:,.2f}" if source != "*" or len(by_passes) > 1 else f"{count:,.2f}"
        for source, count in by_passes
    ]
    epoch = f"epoch {run['epoch']} {screen.gauge(run['epoch_share'])} {run['epoch_share']:.0%}"
    yield from screen.lines(
        f"{epoch}, passes: {listed(passes, _PASSES_SHOWN)}" if passes else epoch, indent="  "
    )


def _trainers_table(screen: Screen, trainers: list[Status]) -> Iterator[Text]:
    """Of many trainers, those that wait longest are shown."""
    shown = sorted(trainers, key=lambda row: -row["waiting_share"])[:_TRAINERS_SHOWN]
    shown.sort(key=lambda row: (row["run"] or "", row["kind"] or "", row["rank"] or 0))
    titles = "TRAINER", "STREAM", "RUN", "RANK", "EPOCH", "STEP", "ROWS/S", "WAITS"
    yield from screen.table(titles, list(map(_trainer_row, shown)))
    if len(trainers) > len(shown):
        yield from screen.lines(
            f"... and {len(trainers) - len(shown):,} that wait less; --json lists all"
        )


def _sources_table(screen: Screen, status: Status, most: int) -> Iterator[Text]:
    corpus = {source["name"]: source for source in status["corpus_sources"]}
    documents = {source["name"]: source["documents"] for source in status["sources"]}
    names, total = list(corpus | documents), sum([source["tokens"] for source in corpus.values()])
    rows = []
    for name in names[:most]:
        source = corpus.get(name, {})
        share = screen.bar(source["tokens"] / total) if source and total else None
        rows.append(
            (name, source.get("tokens"), source.get("held_out"), share, documents.get(name))
        )
    yield from screen.table(("SOURCE", "TO TRAIN ON", "HELD OUT", "SHARE", "VAL DOCUMENTS"), rows)
    if len(names) > most:
        yield from screen.lines(f"... and {len(names) - most:,} more; --json lists all")


def _state(row: Status) -> Cell:
    return Cell(row["state"], _STYLES.get(row["state"], "yellow"))


def _set_row(row: Status) -> tuple[object, ...]:
    sizes = row["samples"], row["full_width"], row["width"]
    framing, awaited = row["framing"] and str(Framing(**row["framing"])), row["waiting_for"]
    return row["name"], _state(row), row["snapshot"], *sizes, framing, ", ".join(awaited)


def _trainer_row(row: Status) -> tuple[object, ...]:
    who = f"{row['host']}:{row['pid']}" if row["host"] else None
    position = f"{row['rank']}/{row['world_size']}", row["epoch"], row["step"]
    pace = round(row["samples_per_second"]), row["waiting_share"]
    return who, row["kind"], row["run"], *position, *pace


def _detail(job: Status) -> str:
    if progress := job.get("progress"):
        share = f" {progress['done'] / progress['total']:.0%}" if progress["total"] else ""
        return f"{progress['item']}{share}"
    if job["state"] == "waiting":
        return "no input yet"
    return ", ".join(
        f"{job[key]:,} {key}"
        for key in ("sources", "files", "parts", "shards", "documents", "tokens", "merges")
        if key in job
    ) + (f", {job['skipped']:,} empty records skipped" if job.get("skipped") else "")


def _rounded(number: float) -> str:
    """Return a large number with three digits, such as 12.3M."""
    for letter, size in (("T", 1e12), ("B", 1e9), ("M", 1e6)):
        if number >= size * 0.9995:
            return f"{number / size:.3g}{letter}"
    return f"{number:,.0f}"


def _age(since: float | None) -> str | None:
    """Return the time since `since` in a few characters."""
    if since is None:
        return None
    seconds = max(0.0, time.time() - since)
    for unit, size in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s"
