"""`shardfeed inspect ROOT` as people read it. The command's `--json` prints the same facts for programs."""

from collections.abc import Iterator
from typing import Any

from rich.text import Text

from shardfeed.daemon.cli.screen import Screen
from shardfeed.protocol.text import counted

Plain = dict[str, Any]
_SOURCES_SHOWN, _HISTOGRAMS_SHOWN = 40, 8


def show(document: Plain) -> None:
    screen, sets = Screen(), document["sets"]
    sources = sorted(document["sources"].items(), key=lambda item: -item[1]["tokens"])
    documents, tokens = (sum([one[key] for _, one in sources]) for key in ("documents", "tokens"))
    held = (
        [
            f"{counted(documents, 'document')} and {tokens:,} tokens in {counted(len(sources), 'source')}"
        ]
        if sources
        else []
    )
    held += [counted(len(sets), "calibration set")] if sets else []
    screen.print(
        screen.lines(f"{document['root']}: {'; '.join(held) or 'no shards and no sets yet'}")
    )
    screen.print(_sources(screen, sources))
    if seq_len := document["seq_len"]:
        screen.print(_rows(screen, sources[:_SOURCES_SHOWN], seq_len))
    for name, source in sources[:_HISTOGRAMS_SHOWN]:
        screen.print(_histogram(screen, f"Documents of {name}", source["lengths"]))
    if len(sources) > _HISTOGRAMS_SHOWN:
        screen.print([Text(), *screen.lines("--json has the lengths of the other sources.")])
    rows = [(name, one["samples"], one["tokens"], one["width"]) for name, one in sets.items()]
    screen.print(screen.table(("SET", "SAMPLES", "TOKENS", "WIDTH"), rows))
    for name, one in sets.items():
        screen.print(_histogram(screen, f"Samples of {name}", one["lengths"]))


def _sources(screen: Screen, sources: list[tuple[str, Plain]]) -> Iterator[Text]:
    yield from screen.table(
        ("SOURCE", "SHARDS", "DOCUMENTS", "TOKENS", "DUPLICATES", "VAL COPIES"),
        [
            (
                name,
                one["shards"],
                one["documents"],
                one["tokens"],
                one["duplicates"] / (one["documents"] or 1),
                one["validation_copies"],
            )
            for name, one in sources[:_SOURCES_SHOWN]
        ],
    )
    if len(sources) > _SOURCES_SHOWN:
        yield from screen.lines(f"... and {len(sources) - _SOURCES_SHOWN:,} more; --json lists all")
    if sources:
        yield from screen.lines(
            "DUPLICATES recur. They are trained on, unless their whole shard is a copy.", "dim"
        )
        yield from screen.lines("VAL COPIES equal a validation document, and are held out.", "dim")


def _rows(screen: Screen, sources: list[tuple[str, Plain]], seq_len: int) -> Iterator[Text]:
    yield from screen.table(
        (f"AT SEQ_LEN {seq_len:,}", "CUT BY WINDOWS", "SPLIT BY PACKING", "PACKED ROWS FULL"),
        [
            (name, one["cut_by_windows"], one["split_by_packing"], one["packed_fill"])
            for name, one in sources
        ],
    )


def _histogram(screen: Screen, title: str, lengths: Plain) -> Iterator[Text]:
    if not (buckets := lengths["histogram"]):
        return
    total = sum([bucket["count"] for bucket in buckets])
    yield Text()
    yield from screen.lines(
        f"{title}: {lengths['mean']:,.0f} tokens on average, {lengths['longest']:,} at most", "bold"
    )
    rows = [
        (
            f"{bucket['from']:,} to {bucket['to']:,}",
            bucket["count"],
            screen.bar(bucket["count"] / total, 40),
        )
        for bucket in buckets
    ]
    _, *table = screen.table(("TOKENS", "COUNT", "SHARE"), rows)
    yield from table
