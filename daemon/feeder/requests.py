"""Answering requests. This runs in a feeder's threads, so it may block, and touches no socket."""

from collections.abc import Callable
from typing import Any

import numpy as np

from shardfeed.daemon.feeder.control import FeederConfig, GetStatus, LocateOutput, Question
from shardfeed.daemon.feeder.peer import Peer
from shardfeed.daemon.feeder.router import Reply, reply
from shardfeed.daemon.feeder.subscription import DaemonHost, Subscription
from shardfeed.daemon.store.objects import Store
from shardfeed.protocol.errors import ProtocolError
from shardfeed.protocol.messages import Header, count
from shardfeed.protocol.objects import version_of
from shardfeed.protocol.requests import Resolved, ResolveRequest, SubscribeRequest
from shardfeed.protocol.settings import short_name


class Requests:
    def __init__(self, config: FeederConfig, ask: Callable[[Question], Any]) -> None:
        self._ask = ask
        self._store = Store(config.state_dir)
        self._shards_dir = str(config.shards_dir)

    def answer(self, peer: Peer, header: Header) -> list[Reply]:
        match header["type"]:
            case "status":
                return [reply("status", header["id"], {"status": self._ask(GetStatus())})]
            case "resolve":
                return [self._resolve(header)]
            case "fetch":
                return [self._fetch(header)]
            case "subscribe":
                self._subscribe(peer, header)
                return []  # the subscription's first turn answers
            case other:
                raise ProtocolError(f"There is no request of the type {other!r:.60}.")

    def _resolve(self, header: Header) -> Reply:
        request = ResolveRequest.from_header(header)
        resolved = Resolved(self._ask(request), applied=list(request.settings.to_plain()))
        return reply("resolved", header["id"], resolved.to_header())

    def _subscribe(self, peer: Peer, header: Header) -> None:
        replaced, peer.subscription = peer.subscription, None
        request = SubscribeRequest.from_header(header)
        host = DaemonHost(self._store.folder, self._shards_dir, request.settings, self._ask)
        peer.subscription = Subscription(header["id"], request, host, replaced)

    def _fetch(self, header: Header) -> Reply:
        name, version = short_name("name", header.get("name")), header.get("version")
        offset = count(header, "offset")
        key, read_chunk = self._ask(
            LocateOutput(name, None if version is None else short_name("version", version))
        )
        chunk = read_chunk(self._store, key, offset)
        body = {"version": version_of(key), "size": chunk.size, "sha256": chunk.sha256}
        return reply("chunk", header["id"], body, {"data": np.frombuffer(chunk.data, np.uint8)})
