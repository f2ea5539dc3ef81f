"""`shardfeed show`: the rows of the step that follows a saved state."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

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
        for rank in range(world_size):
            with client.replay(state, rank=rank, world_size=world_size) as stream:
                batch = next(stream)
                origins = stream.origins(batch)
            if rank == 0:
                epoch, step, snapshot, *_ = batch.info
                echo(f"Epoch {epoch}, step {step}, world size {world_size}, snapshot {snapshot}")
                decoder = _decoder(target, client, batch)
            for line in _row_lines(rank, batch, origins, decoder):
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
    rank: int, batch: Batch, origins: list[tuple[str, int]], decoder: Decoder | None
) -> Iterator[str]:
    for row, (name, at) in enumerate(origins):
        if "tokenized" in batch:
            ids = batch["tokenized"][row, : batch["eos_pos"][row] + 1].tolist()
            origin = (
                f"set {name}, row {at}, as a {'query' if batch['is_query'][row] else 'document'}"
            )
        else:
            targets = batch["mask"][row].sum() if "mask" in batch else batch["tokens"].shape[1]
            ids, origin = batch["tokens"][row, : targets + 1].tolist(), f"{name}, offset {at}"
        counts = batch.info.weight and len(ids) > ("mask" in batch)
        yield ""
        yield f"Rank {rank}, row {row}: {origin}{'' if counts else ' (a filler, which does not count)'}"
        yield f"  {decoder.text_of(ids) if decoder else ' '.join(map(str, ids))}"
