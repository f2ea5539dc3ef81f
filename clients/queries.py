"""Asking the daemon about a stream. That makes no pin, and has a connection of its own, so that the
batches that are on their way stay so."""

from typing import Any

from shardfeed.clients.position import StreamOptions
from shardfeed.clients.subscribing import send_with_pages
from shardfeed.clients.transport.channel import Channel
from shardfeed.protocol.cursor import Cursor
from shardfeed.protocol.errors import ProtocolError, VersionMismatchError
from shardfeed.protocol.messages import Header
from shardfeed.protocol.requests import QueryRequest
from shardfeed.protocol.settings import Settings

_QUERY_REFUSED = "no request of the type 'query'"
"""In the first release's words."""


class Queries:
    def __init__(self, channel: Channel, options: StreamOptions) -> None:
        self._channel, self._options = channel, options

    def ask(self, question: str, settings: Settings, cursor: Cursor) -> Any:
        channel, options = self._channel, self._options

        def attempt() -> Any:
            run = options.run if channel.is_at_first_endpoint else None
            request = QueryRequest(question, settings, options.share, cursor, run, options.snapshot)
            return send_with_pages(self._send, request).get("value")

        channel.prefer_first_endpoint()
        try:
            return channel.retry(attempt)
        except ProtocolError as refusal:
            if _QUERY_REFUSED not in str(refusal):
                raise
            raise VersionMismatchError(
                f"The daemon at {channel.endpoint} is too old to tell a stream's {question}. "
                "Upgrade shardfeed on its host."
            ) from None

    def close(self) -> None:
        self._channel.close()

    def _send(self, body: Header) -> Header:
        return self._channel.request("query", body, "answer")[0]
