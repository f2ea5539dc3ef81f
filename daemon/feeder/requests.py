"""Answering requests. This runs in a feeder's threads, so it may block, and touches no socket."""

from weakref import WeakValueDictionary

import numpy as np

from shardfeed.daemon.feeder.cache import RecentAnswers, WeakCache
from shardfeed.daemon.feeder.control import FeederConfig, SupervisorService
from shardfeed.daemon.feeder.host import DaemonHost
from shardfeed.daemon.feeder.peer import Peer, StreamWork, lane_of
from shardfeed.daemon.feeder.queries import Query
from shardfeed.daemon.feeder.resolve import resolve
from shardfeed.daemon.feeder.router import Reply, reply
from shardfeed.daemon.feeder.subscription import Subscription
from shardfeed.daemon.store.objects import Store
from shardfeed.protocol.checks import short_name
from shardfeed.protocol.errors import ProtocolError, SnapshotGoneError
from shardfeed.protocol.objects import version_of
from shardfeed.protocol.records import count
from shardfeed.protocol.streams.cursor import Cursor
from shardfeed.protocol.streams.paged_ledger import Page
from shardfeed.protocol.wire.messages import Header
from shardfeed.protocol.wire.pages import PagesMissingError, with_pages_from
from shardfeed.protocol.wire.requests import (
    QueryRequest,
    ResolveRequest,
    StreamRequest,
    SubscribeRequest,
    read_request,
)


class Requests:
    def __init__(self, config: FeederConfig, supervisor: SupervisorService) -> None:
        self._config, self._supervisor = config, supervisor
        self._store = Store(config.state_dir)
        self._work, self._answers = WeakCache(), RecentAnswers()
        self._pages: WeakValueDictionary[str, Page] = WeakValueDictionary()
        """The pages of the ledgers that are in use, by digest. No client need send these."""

    def forget_answers(self) -> None:
        self._answers.forget()

    def answer(self, peer: Peer, header: Header) -> list[Reply]:
        """Return the replies to a request. There are none yet if work has been left with `peer`."""
        match header["type"]:
            case "status":
                return [reply("status", header["id"], {"status": self._supervisor.status()})]
            case "resolve":
                return self._resolve(peer, header)
            case "fetch":
                return [self._fetch(header)]
            case "subscribe":
                return self._subscribe(peer, header)
            case "query":
                return self._query(peer, header)
            case other:
                raise ProtocolError(f"There is no request of the type {other!r:.60}.")

    def _resolve(self, peer: Peer, header: Header) -> list[Reply]:
        try:
            request = read_request(ResolveRequest, header, self._pages)
        except PagesMissingError as lack:
            return [reply("resolved", header["id"], self._ask_for_pages(peer, lack))]
        request = request._replace(cursor=with_pages_from(self._pages, request.cursor))
        host = self._host_for(request)

        def answer() -> list[Reply]:
            resolved = resolve(request, host)
            peer.last_resolve, peer.pages = (request, host), []
            return [reply("resolved", header["id"], resolved._asdict())]

        lane = lane_of(request.settings.kind, is_first=request.is_first)
        peer.stream_work = StreamWork(lane, header["id"], answer)
        return []  # resolving may read shards, so the lane of the stream's kind answers

    def _subscribe(self, peer: Peer, header: Header) -> list[Reply]:
        if peer.subscription:
            peer.subscription.end()
        try:
            request = read_request(SubscribeRequest, header, self._pages)
        except PagesMissingError as lack:
            return [reply("opened", header["id"], self._ask_for_pages(peer, lack))]
        host = self._host_for(request)
        peer.subscription = Subscription(
            header["id"], request, host, self._pages, peer.subscription
        )
        peer.pages = []
        return []  # the subscription's first turn answers

    def _query(self, peer: Peer, header: Header) -> list[Reply]:
        try:
            request = read_request(QueryRequest, header, self._pages)
        except PagesMissingError as lack:
            return [reply("answer", header["id"], self._ask_for_pages(peer, lack))]
        request = request._replace(cursor=with_pages_from(self._pages, request.cursor))
        query = Query(request, self._host_for(request))

        def answer() -> list[Reply]:
            value = query.answer()
            peer.query, peer.pages = query, []
            return [reply("answer", header["id"], {"value": value})]

        lane = lane_of(request.settings.kind, is_first=request.cursor == Cursor())
        peer.stream_work = StreamWork(lane, header["id"], answer)
        return []

    def _ask_for_pages(self, peer: Peer, lack: PagesMissingError) -> Header:
        """Keep the pages that are here, and return the body of a reply that asks for the others."""
        peer.pages = [self._pages.setdefault(page.digest, page) for page in lack.found]
        return {"missing": lack.missing}

    def _host_for(self, request: StreamRequest) -> DaemonHost:
        shared, makes_pins = (self._work, self._answers), not isinstance(request, QueryRequest)
        return DaemonHost(
            self._config, self._supervisor, *shared, request.settings, request.run, makes_pins
        )

    def _fetch(self, header: Header) -> Reply:
        name, version = short_name("name", header.get("name")), header.get("version")
        offset = count(header, "offset")
        version = None if version is None else short_name("version", version)
        try:
            key, read_chunk = self._supervisor.locate_output(name, version)
        except SnapshotGoneError as gone:
            raise SnapshotGoneError(f"{gone} For the newest, give no version.") from None
        chunk = read_chunk(self._store, key, offset)
        body = {"version": version_of(key), "size": chunk.size, "sha256": chunk.sha256}
        return reply("chunk", header["id"], body, {"data": np.frombuffer(chunk.data, np.uint8)})
