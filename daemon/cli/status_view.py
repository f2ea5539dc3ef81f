"""`shardfeed status`, for people."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from shardfeed.clients.client import Client
from shardfeed.daemon.cli.terminal import echo, passed_over_lines
from shardfeed.protocol.errors import UnreachableError
from shardfeed.protocol.text import printable

Status = dict[str, Any]
_SOURCES_SHOWN = 20
_NEVER_WRAPPED = 100_000


def show(status: Status) -> None:
    for line in _overview(status, _SOURCES_SHOWN):
        echo(line)
    for line in _problems(status):
        echo(line, is_error=True)


def watch(client: Client, as_json: bool) -> None:
    """Redraw in a terminal, and append elsewhere. A daemon that restarts is waited for."""
    live = Live(auto_refresh=False) if sys.stdout.isatty() and not as_json else None
    with suppress(KeyboardInterrupt), live or nullcontext():
        while True:
            lines = _as_json(client) if as_json else _for_people(client)
            if live:
                live.update(Text("\n".join(map(printable, lines))), refresh=True)
            else:
                for line in lines:
                    echo(line)
            time.sleep(1)


def _as_json(client: Client) -> list[str]:
    try:
        return [json.dumps(client.status())]
    except UnreachableError as failure:
        return [json.dumps({"healthy": False, "error": str(failure)})]


def _for_people(client: Client) -> list[str]:
    try:
        status = client.status()
    except UnreachableError as failure:
        return [str(failure)]
    return [*_overview(status, 0), *_problems(status), ""]


def _problems(status: Status) -> list[str]:
    return [f"{problem['level']}: {problem['message']}" for problem in status["problems"]]


def _overview(status: Status, sources: int) -> Iterator[str]:
    health, corpus = "healthy" if status["healthy"] else "has errors", status["corpus"]
    yield f"{status['root']}: {health}, pid {status['pid']}, up {_age(status['started'])}"
    yield f"Store: {status['store']['bytes'] / 1e6:,.1f} MB in {status['store']['objects']:,} objects"
    yield f"Corpus: {corpus['tokens']:,} tokens in {corpus['shards']:,} shards"
    yield from passed_over_lines(status)
    yield from _table(
        ("JOB", "STATE", "VERSION", "AGE", "DETAIL"),
        [
            (name, job["state"], job.get("version"), _age(job.get("built")), _detail(job))
            for name, job in status["jobs"].items()
        ],
    )
    listed = status["sources"][:sources]
    yield from _table(("SOURCE", "DOCUMENTS"), [(one["name"], one["documents"]) for one in listed])
    if listed and len(status["sources"]) > sources:
        yield f"... and {len(status['sources']) - sources:,} more; --json lists all"
    yield from _table(
        ("SET", "STATE", "SNAPSHOT", "SAMPLES", "WIDTH", "WAITING FOR"),
        [
            (
                s["name"],
                s["state"],
                s["snapshot"],
                s["samples"],
                s["width"],
                ", ".join(s["waiting_for"]),
            )
            for s in status["sets"]
        ],
    )
    yield from _table(
        ("TRAINER", "STREAM", "RUN", "RANK", "EPOCH", "STEP", "SAMPLES/S", "WAITING"),
        sorted(map(_trainer, status["subscribers"]), key=str),
    )


def _trainer(row: Status) -> tuple[object, ...]:
    who = f"{row['host']}:{row['pid']}" if row["host"] else None
    place = f"{row['rank']}/{row['world_size']}", row["epoch"], row["step"]
    pace = round(row["samples_per_second"]), "yes" if row["waiting"] else "no"
    return who, row["kind"], row["run"], *place, *pace


def _detail(job: Status) -> str:
    if progress := job.get("progress"):
        share = f" {progress['done'] / progress['total']:.0%}" if progress["total"] else ""
        return f"{progress['item']}{share}"
    return ", ".join(
        f"{job[key]:,} {key}" for key in ("sources", "documents", "tokens", "merges") if key in job
    )


def _table(titles: tuple[str, ...], rows: list[tuple[object, ...]]) -> Iterator[str]:
    if not rows:
        return
    table = Table(*titles, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(_cell(value)) for value in row))
    yield ""
    for segments in Console(width=_NEVER_WRAPPED).render_lines(table, pad=False):
        yield "".join(segment.text for segment in segments).rstrip()


def _cell(value: object) -> str:
    if value is None or value == "":
        return "-"
    return f"{value:,}" if isinstance(value, int) else printable(str(value))


def _age(since: float | None) -> str | None:
    if since is None:
        return None
    seconds = max(0.0, time.time() - since)
    for unit, size in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s"
