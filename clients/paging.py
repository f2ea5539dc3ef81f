"""Sending a request that holds a cursor, with no more of its ledger than the daemon lacks."""

import random

from shardfeed.clients.transport.channel import Channel
from shardfeed.protocol.errors import ProtocolError
from shardfeed.protocol.messages import Header, texts
from shardfeed.protocol.requests import StreamRequest

_PAGES_A_REQUEST = 16
_random = random.SystemRandom()  # the trainer's own generator must not be moved on


def send_with_pages(channel: Channel, kind: str, request: StreamRequest, answer: str) -> Header:
    """Make one attempt, and return the daemon's answer."""
    pages = request.cursor.pages
    header, _ = channel.request(kind, request.to_header(left_out=pages), answer)
    unsent = set(pages)
    while missing := set(texts(header, "missing")):
        if not missing <= unsent:
            raise ProtocolError(
                "The daemon asks for a page that it was sent, or that there is not."
            )
        # Ranks that resume together each send other pages, and so share the work.
        chosen = set(_random.sample(list(missing), min(len(missing), _PAGES_A_REQUEST)))
        unsent -= chosen
        header, _ = channel.request(kind, request.to_header(left_out=pages.keys() - chosen), answer)
    return header
