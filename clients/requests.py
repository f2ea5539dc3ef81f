"""Sending the requests that hold a cursor, and asking the daemon questions about a stream."""

import random
from typing import Any

from shardfeed.clients.position import StreamOptions
from shardfeed.clients.transport.channel import Channel
from shardfeed.protocol.errors import ProtocolError
from shardfeed.protocol.records import texts
from shardfeed.protocol.streams.cursor import Cursor
from shardfeed.protocol.streams.settings import Settings
from shardfeed.protocol.wire.messages import Header
from shardfeed.protocol.wire.pages import pages_of
from shardfeed.protocol.wire.requests import QueryRequest, StreamRequest, write_request

_PAGES_PER_REQUEST = 16
_random = random.SystemRandom()  # the trainer's own generator must not be moved on


def send_with_pages(channel: Channel, kind: str, request: StreamRequest, answer: str) -> Header:
    """Make one attempt at a request, and return the daemon's answer.

    The ledger is first sent as digests alone. The pages that the daemon then asks for follow,
    a few at a time.
    """
    pages = pages_of(request.cursor)
    header, _ = channel.request(kind, write_request(request, left_out=pages), answer)
    unsent = set(pages)
    while missing := set(texts(header, "missing")):
        if not missing <= unsent:
            raise ProtocolError(
                "The daemon asks for a page that it was sent, or that there is not."
            )
        # Ranks that resume together each send other pages, and so share the work.
        chosen = set(_random.sample(list(missing), min(len(missing), _PAGES_PER_REQUEST)))
        unsent -= chosen
        header, _ = channel.request(
            kind, write_request(request, left_out=pages.keys() - chosen), answer
        )
    return header


class Queries:
    """Asks the daemon about a stream. No question makes a pin.

    Questions have a connection of their own, so the batches that are on their way are not lost.
    """

    def __init__(self, channel: Channel, options: StreamOptions) -> None:
        self._channel, self._options = channel, options

    def ask(self, question: str, settings: Settings, cursor: Cursor) -> Any:
        self._channel.prefer_first_endpoint()
        return self._channel.retry(lambda: self._attempt(question, settings, cursor))

    def state_of_pins(self, settings: Settings, cursor: Cursor, receipt: str) -> str | None:
        """Return what the first endpoint says of the pins on `receipt`, or None if it is down."""

        def attempt() -> str:
            self._channel.use_first_endpoint()
            return str(self._attempt("pins", settings, cursor._replace(ledger=None), receipt))

        try:
            return self._channel.try_once(attempt)
        finally:
            self.close()

    def close(self) -> None:
        self._channel.close()

    def _attempt(
        self, question: str, settings: Settings, cursor: Cursor, receipt: str | None = None
    ) -> Any:
        options = self._options
        run = options.run if self._channel.is_at_first_endpoint else None
        request = QueryRequest(
            question, settings, options.world, cursor, run, options.snapshot, receipt
        )
        return send_with_pages(self._channel, "query", request, "answer").get("value")
