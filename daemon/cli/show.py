"""`shardfeed show`: the rows of the step that follows a saved state."""

import json
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby, pairwise, takewhile
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from shardfeed.clients.batch import Batch
from shardfeed.clients.client import Client
from shardfeed.daemon.cli.decoders import Decoder, decoder_of_daemon, decoder_of_root
from shardfeed.daemon.cli.terminal import echo
from shardfeed.daemon.file_io import open_text
from shardfeed.daemon.problems import InputError, ProblemError
from shardfeed.protocol.errors import ShardfeedError, StateError
from shardfeed.protocol.streams.state import read_state

MAX_STATE_BYTES = 1 << 29
_HOW_TO_SAVE = "Write it with json.dump(stream.state_dict(), file)"


def show(target: str, file: Path, skip: int, world_size: int, timeout: float) -> None:
    state = _load_state(file)
    with Client(target, timeout) as client:
        first = client.replay(state, world_size=world_size)
        first.skip(skip)
        if first.has_ended:
            cause = f"its stream ends before the step that --skip {skip} leads to"
            raise InputError(file, cause, "Give an earlier state, or skip fewer steps")
        state, decoder = first.state_dict(), None
        is_packed = bool(first.settings.to_plain().get("pack"))
        for rank in range(world_size):
            with client.replay(state, rank=rank, world_size=world_size) as stream:
                batch = next(stream)
                origins = stream.origins(batch)
            if rank == 0:
                epoch, step, snapshot, *_ = batch.info
                echo(f"Epoch {epoch}, step {step}, world size {world_size}, snapshot {snapshot}")
                decoder = _decoder(target, client, batch)
            for line in _row_lines(rank, batch, origins, decoder, is_packed):
                echo(line)


def _load_state(file: Path) -> dict[str, Any]:
    if file.stat().st_size > MAX_STATE_BYTES:
        cause = f"it passes the limit of {MAX_STATE_BYTES >> 20} MiB for a state"
        raise InputError(file, cause, _HOW_TO_SAVE)
    try:
        with open(file, "rb") as saved:
            state: dict[str, Any] = json.load(open_text(saved, errors="strict"))
        read_state(state)
    except json.JSONDecodeError as failure:
        place = f"line {failure.lineno}, column {failure.colno}"
        raise InputError(file, f"it is not JSON ({failure.msg})", _HOW_TO_SAVE, place) from None
    except (UnicodeError, RecursionError):
        raise InputError(
            file, "it is not JSON, and may be a whole checkpoint", _HOW_TO_SAVE
        ) from None
    except StateError as failure:
        raise StateError(f"{file}: {failure}") from None
    return state


def _decoder(target: str, client: Client, batch: Batch) -> Decoder | None:
    """Return a decoder for the root's tokenizer. If there is none, warn and return None."""
    try:
        decoder = decoder_of_daemon(client) if "://" in target else decoder_of_root(Path(target))
    except (ProblemError, ShardfeedError, OSError) as failure:
        echo(f"warning: ids are shown in place of text. {failure}", is_error=True)
        return None
    if "tokenized" in batch:
        echo("The text is by the root's tokenizer, which need not be that of the sets.")
    return decoder


def _row_lines(
    rank: int,
    batch: Batch,
    origins: list[tuple[str, int]],
    decoder: Decoder | None,
    is_packed: bool,
) -> Iterator[str]:
    def text_of(ids: Iterable[int]) -> str:
        return decoder.text_of(list(ids)) if decoder else " ".join(map(str, ids))

    for row, (name, at) in enumerate(origins):
        origin, counts = f"{name}, offset {at}", bool(batch.info.weight)
        if "tokenized" in batch:
            lines = [text_of(batch["tokenized"][row, : batch["eos_pos"][row] + 1].tolist())]
            origin = (
                f"set {name}, row {at}, as a {'query' if batch['is_query'][row] else 'document'}"
            )
        elif "mask" in batch:
            counts = bool(batch["mask"][row].any())
            starts = np.flatnonzero(batch["position_ids"][row] == 0).tolist() if is_packed else [0]
            documents = _documents(
                batch["tokens"][row].tolist(), batch["mask"][row].tolist(), starts
            )
            lines = [_marked(document, text_of, " " * (decoder is None)) for document in documents]
        else:
            lines = [text_of(batch["tokens"][row].tolist())]
        remark = "" if counts else " (a filler, or masked whole, so it does not count)"
        yield ""
        yield f"Rank {rank}, row {row}: {origin if name else 'no shard'}{remark}"
        yield from (f"  {line}" for line in lines)


def _documents(ids: list[int], mask: list[bool], starts: list[int]) -> list[list[tuple[int, bool]]]:
    """Return a row's documents without its padding, as pairs of an id and whether it is trained on.

    A document's first token is never a target, so it is shown as the next one is.
    """
    tokens = list(zip(ids, [False, *mask], strict=True))
    repeats = len(list(takewhile((ids[-1], False).__eq__, reversed(tokens))))
    if repeats and ids[-2] == ids[-1]:  # one masked separator alone may be a document's own
        del tokens[max(starts[-1], len(tokens) - repeats) :]
    documents = [tokens[start:stop] for start, stop in pairwise([*starts, len(ids)])]
    for document in documents:
        if len(document) > 1:
            document[0] = document[0][0], document[1][1]
    return [document for document in documents if document]


def _marked(
    document: list[tuple[int, bool]], text_of: Callable[[Iterable[int]], str], joint: str
) -> str:
    parts = []
    for is_trained, run in groupby(document, key=itemgetter(1)):
        text = text_of(map(itemgetter(0), run))
        parts.append(text if is_trained else f"[masked: {text}]")
    return joint.join(parts)
