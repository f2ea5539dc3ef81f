"""`Client`, which opens streams and asks the daemon for status, events and files."""

import math
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

from shardfeed.clients.events import Event, Events
from shardfeed.clients.fetch import fetch
from shardfeed.clients.launch import world_of
from shardfeed.clients.position import StreamOptions
from shardfeed.clients.stream import Stream
from shardfeed.clients.transport.channel import Channel
from shardfeed.clients.transport.endpoints import (
    CurveKeys,
    Endpoint,
    PathLike,
    Route,
    TargetLike,
    checked_path,
    parse_target,
)
from shardfeed.protocol.checks import is_number, one_of, short_name, whole_number
from shardfeed.protocol.errors import UsageError
from shardfeed.protocol.records import required
from shardfeed.protocol.streams.calibration.settings import CalibrationSettings
from shardfeed.protocol.streams.kinds import settings_from_plain
from shardfeed.protocol.streams.settings import MAX_EPOCHS, MAX_SNAPSHOT_LENGTH, Settings
from shardfeed.protocol.streams.state import read_state
from shardfeed.protocol.streams.tokens.settings import TokenSettings
from shardfeed.protocol.streams.validation.settings import ValidationSettings
from shardfeed.protocol.streams.world import World
from shardfeed.protocol.wire.messages import MAX_CREDIT, Header

T = TypeVar("T")
Mix = Mapping[str, float] | Sequence[tuple[float, Mapping[str, float]]]
_PREFETCH = 256


class Client:
    """Streams, events, status and outputs from a daemon. Nothing connects until it is used.

    `target` is a data root, "tcp://host:port", "ipc://path", or a list of replicas. It defaults
    to $SHARDFEED_ENDPOINT, else "data". `timeout` bounds each wait for the daemon, in seconds.
    The keys are paths of CURVE key files. With `shortcut`, a trainer on the daemon's host reads
    the daemon's files itself where it may. With `spread`, each rank reads from the replica that
    its rank chooses, and not all from the first. With `autostart`, or $SHARDFEED_AUTOSTART=1, a
    daemon is started on a root where none answers.
    """

    def __init__(
        self,
        target: TargetLike = None,
        timeout: float | None = 60,
        *,
        server_key: PathLike | None = None,
        secret_key: PathLike | None = None,
        shortcut: bool = True,
        spread: bool = False,
        autostart: bool | None = None,
    ) -> None:
        timeout = math.inf if timeout is None else timeout
        if not (is_number(timeout) and timeout >= 0):
            raise UsageError(f"timeout must be a number of seconds, or None; not {timeout!r:.60}.")
        one_of("shortcut", shortcut, (True, False))
        one_of("spread", spread, (True, False))
        one_of("autostart", autostart, (True, False, None))
        for name, key in (("server_key", server_key), ("secret_key", secret_key)):
            if key is not None:
                checked_path(name, key)
        endpoints = parse_target(target)
        remote = any(endpoint.path is None for endpoint in endpoints)
        keys = CurveKeys.find(server_key, secret_key) if remote else None
        spread = bool(spread) and len(endpoints) > 1
        self._route = Route(
            endpoints, keys, float(timeout), spread, _autostart(autostart, endpoints)
        )
        self._shortcut = bool(shortcut)
        self._validation_receipts: dict[str, str] = {}
        self._closers: set[weakref.WeakMethod[Callable[[], None]]] = set()
        """What `close` calls. A WeakSet would fail if another thread added to it during a copy."""

    def calibration(
        self,
        sets: str | Sequence[str] | Mapping[str, float],
        batch_tokens: int = 10_000,
        *,
        seed: int = 0,
        epochs: int | None = 1,
        rank: int | None = None,
        world_size: int | None = None,
        run: str | None = None,
        snapshot: str | None = None,
        sort_window: int = 65_536,
        pad_to_multiple: int = 1,
        prefetch: int = _PREFETCH,
        dim: int | None = None,
        query_prefix: Sequence[int] | None = None,
        doc_prefix: Sequence[int] | None = None,
        max_length: int | None = None,
        role: str = "random",
        holdout: float = 0.0,
        split: str = "train",
    ) -> Stream:
        """Open a stream of batches of `tokenized`, `embedding`, `eos_pos`, `idx` and `is_query`.

        A dict of sets gives their shares of the samples, and adds `source`.
        """
        names: Any = [sets] if isinstance(sets, str) else sets
        weights = None
        if isinstance(sets, Mapping):
            names, weights = list(sets), tuple(sets.values())
        prefixes: dict[str, Any] = {"query_prefix": query_prefix, "doc_prefix": doc_prefix}
        settings = CalibrationSettings(
            names,
            batch_tokens,
            seed,
            sort_window,
            pad_to_multiple,
            weights=weights,
            dim=dim,
            max_length=max_length,
            role=role,
            holdout=holdout,
            split=split,
            **prefixes,
        )
        return self._stream(settings, epochs, rank, world_size, run, snapshot, prefetch)

    def tokens(
        self,
        seq_len: int = 1024,
        batch_size: int = 8,
        *,
        refresh_windows: int = 65_536,
        seed: int = 0,
        epochs: int | None = 1,
        rank: int | None = None,
        world_size: int | None = None,
        run: str | None = None,
        snapshot: str | None = None,
        prefetch: int = _PREFETCH,
        mix: Mix | None = None,
        exhausted: str = "repeat",
        documents: bool = False,
        pack: bool = False,
    ) -> Stream:
        """Open a stream of batches of `tokens`, shaped (batch_size, seq_len + 1).

        No validation document is in them. `mix` gives weights by name or glob, or stages of them, and
        adds `source`. `documents` adds `position_ids`. `pack` fills each row with whole documents, and
        adds `position_ids` and `mask`.
        """
        given: Any = mix
        settings = TokenSettings(
            seq_len,
            batch_size,
            seed,
            refresh_windows,
            given,
            exhausted,
            documents=documents,
            pack=pack,
        )
        return self._stream(settings, epochs, rank, world_size, run, snapshot, prefetch)

    def validation(
        self,
        seq_len: int = 1024,
        batch_size: int = 8,
        *,
        version: str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        run: str | None = None,
        prefetch: int = _PREFETCH,
        documents: bool = False,
        pack: bool = False,
    ) -> Stream:
        """Open one pass over a version of val.bin, in batches of `tokens`, `mask` and `source`."""
        settings = ValidationSettings(seq_len, batch_size, documents=documents, pack=pack)
        return self._stream(settings, 1, rank, world_size, run, version, prefetch, "version")

    def replay(self, state: Mapping[str, Any], *, rank: int = 0, world_size: int = 1) -> Stream:
        """Open a stream with a state's settings and position, to look at what follows it.

        It reads the snapshot that the state's stream was held to, or else follows the pins of the
        state's run as far as they go. It makes no pin.
        """
        saved = read_state(state)
        settings = settings_from_plain(saved.settings)
        world = World.checked(rank, world_size, settings)
        epochs = 1 if isinstance(settings, ValidationSettings) else None
        options = StreamOptions(
            world, epochs, saved.run, saved.snapshot, 1, self._shortcut, makes_pins=False
        )
        stream = Stream(self._route, settings, options)
        stream.load_state_dict(state)
        self._on_close(stream.close)
        return stream

    def events(self) -> Iterator[Event]:
        """Yield an event for all that is current, then for each change. A reconnection starts over."""
        events = Events(self._route)
        self._on_close(events.disconnect)
        return events

    def status(self) -> dict[str, Any]:
        def ask(channel: Channel) -> Header:
            return channel.retry(lambda: channel.request("status", {}, "status"))[0]

        return required(self._call(ask), "status", dict)

    def fetch(
        self,
        name: str,
        path: PathLike | None = None,
        version: str | None = None,
        *,
        progress: Callable[[int, int], None] | None = None,
    ) -> str:
        """Copy an output to `path`, whole or not at all, and return its version."""
        name = short_name("name", name)
        version = None if version is None else short_name("version", version)
        if not (progress is None or callable(progress)):
            raise UsageError(f"progress is {progress!r:.60}. Give a function of done and total.")
        destination = Path(os.path.expanduser(checked_path("path", path or ".")))
        if os.path.isdir(destination):
            destination /= Path(name).name
        return self._call(lambda channel: fetch(channel, name, destination, version, progress))

    def close(self) -> None:
        """Release every connection. Any call that is waiting raises. The streams can be used again."""
        for reference in self._closers.copy():
            if close := reference():
                close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what is open, so that a client can be pickled or copied."""
        return {**vars(self), "_closers": set()}

    def _on_close(self, method: Callable[[], None]) -> None:
        self._closers.add(weakref.WeakMethod(method, self._closers.discard))

    def _call(self, work: Callable[[Channel], T]) -> T:
        call = _Call(self._route)
        self._on_close(call.close)
        return call.run(work)

    def _stream(
        self,
        settings: Settings,
        epochs: int | None,
        rank: int | None,
        world_size: int | None,
        run: str | None,
        snapshot: str | None,
        prefetch: int,
        snapshot_keyword: str = "snapshot",
    ) -> Stream:
        world = world_of(rank, world_size, settings)
        if world.size > 1 and run is None and snapshot is None:
            raise UsageError(
                f'With world_size > 1, pass run="a name for this job" or {snapshot_keyword}=, so that '
                "all ranks agree on when new data joins."
            )
        options = StreamOptions(
            world,
            None if epochs is None else whole_number("epochs", epochs, 1, MAX_EPOCHS),
            None if run is None else short_name("run", run),
            None
            if snapshot is None
            else short_name(snapshot_keyword, snapshot, MAX_SNAPSHOT_LENGTH),
            whole_number("prefetch", prefetch, 1, MAX_CREDIT),
            self._shortcut,
        )
        receipts = self._validation_receipts if isinstance(settings, ValidationSettings) else None
        stream = Stream(self._route, settings, options, receipts)
        self._on_close(stream.close)
        return stream


class _Call:
    """A connection that lasts for one method of the client."""

    def __init__(self, route: Route) -> None:
        self._channel = Channel(route)

    def run(self, work: Callable[[Channel], T]) -> T:
        try:
            return self._channel.guard.run(lambda: work(self._channel), self._channel.close)
        finally:
            self.close()

    def close(self) -> None:
        self._channel.guard.close(self._channel.close)


def _autostart(asked: bool | None, endpoints: list[Endpoint]) -> bool:
    has_root = any(endpoint.is_root for endpoint in endpoints)
    if asked and not has_root:
        raise UsageError(
            f"autostart needs a data root, and {endpoints[0]} is none. "
            'Write: Client("data", autostart=True)'
        )
    if asked is not None:
        return bool(asked)
    value = os.environ.get("SHARDFEED_AUTOSTART", "").strip()
    if value not in ("", "0", "1"):
        raise UsageError(f"SHARDFEED_AUTOSTART is {value!r:.60}. Set it to 1, or to 0.")
    return has_root and value == "1"
