"""Sending a request that holds a cursor, with no more of its ledger than the daemon lacks."""

import functools
import random
from collections.abc import Callable

from shardfeed.clients.transport.channel import Channel
from shardfeed.protocol.errors import ProtocolError, VersionMismatchError
from shardfeed.protocol.messages import MAX_REQUEST_BYTES, MAX_WHOLE_LEDGER_BYTES, Header, texts
from shardfeed.protocol.requests import Opened, QueryRequest, SubscribeRequest

_PAGES_A_REQUEST = 16
_OUTLINE_REFUSED = "'ledger' is list"
"""In the first release's words."""
_random = random.SystemRandom()  # the trainer's own generator must not be moved on


def subscribe(channel: Channel, request: SubscribeRequest) -> Opened:
    """One attempt."""
    try:
        header = send_with_pages(functools.partial(_ask, channel), request)
    except ProtocolError as refusal:
        if _OUTLINE_REFUSED not in str(refusal):
            raise
        return _subscribe_whole(channel, request)
    return Opened.from_header(header, request.cursor.pages)


def send_with_pages(
    ask: Callable[[Header], Header], request: SubscribeRequest | QueryRequest
) -> Header:
    pages = request.cursor.pages
    header, unsent = ask(request.to_header(left_out=pages)), set(pages)
    while missing := set(texts(header, "missing")):
        if not missing <= unsent:
            raise ProtocolError(
                "The daemon asks for a page that it was sent, or that there is not."
            )
        # Ranks that resume together each send other pages, and so share the work.
        chosen = set(_random.sample(list(missing), min(len(missing), _PAGES_A_REQUEST)))
        unsent -= chosen
        header = ask(request.to_header(left_out=pages.keys() - chosen))
    return header


def _subscribe_whole(channel: Channel, request: SubscribeRequest) -> Opened:
    """For the first release, which refuses an outline."""
    if request.cursor.ledger and request.cursor.ledger.nbytes > MAX_WHOLE_LEDGER_BYTES:
        raise VersionMismatchError(
            f"This stream's list of shards passes the limit of {MAX_REQUEST_BYTES >> 20} MiB that "
            f"the daemon at {channel.endpoint} has. Upgrade shardfeed on its host."
        )
    return Opened.from_header(_ask(channel, request.to_header()), request.cursor.pages)


def _ask(channel: Channel, body: Header) -> Header:
    return channel.request("subscribe", body, "opened")[0]
