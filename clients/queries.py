"""Asking the daemon about a stream. That makes no pin, and has a connection of its own, so that the
batches that are on their way stay so."""

from typing import Any

from shardfeed.clients.paging import send_with_pages
from shardfeed.clients.position import StreamOptions
from shardfeed.clients.transport.channel import Channel
from shardfeed.protocol.cursor import Cursor
from shardfeed.protocol.requests import QueryRequest
from shardfeed.protocol.settings import Settings


class Queries:
    def __init__(self, channel: Channel, options: StreamOptions) -> None:
        self._channel, self._options = channel, options

    def ask(self, question: str, settings: Settings, cursor: Cursor) -> Any:
        self._channel.prefer_first_endpoint()
        return self._channel.retry(lambda: self._attempt(question, settings, cursor))

    def state_of_pins(self, settings: Settings, cursor: Cursor, mark: str) -> str | None:
        """What the first endpoint says of the pins that `mark` stands for. None if it is down."""

        def attempt() -> str:
            self._channel.use_first_endpoint()
            return str(self._attempt("pins", settings, cursor._replace(ledger=None), mark))

        try:
            return self._channel.try_once(attempt)
        finally:
            self.close()

    def close(self) -> None:
        self._channel.close()

    def _attempt(
        self, question: str, settings: Settings, cursor: Cursor, mark: str | None = None
    ) -> Any:
        options = self._options
        run = options.run if self._channel.is_at_first_endpoint else None
        request = QueryRequest(
            question, settings, options.share, cursor, run, options.snapshot, mark
        )
        return send_with_pages(self._channel, "query", request, "answer").get("value")
