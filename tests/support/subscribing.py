"""A feeder's subscriptions in the test's own process, with no socket."""

from typing import NamedTuple

from shardfeed.daemon.feeder.cache import RecentAnswers, WeakCache
from shardfeed.daemon.feeder.control import FeederConfig
from shardfeed.daemon.feeder.host import DaemonHost
from shardfeed.daemon.feeder.resolve import resolve
from shardfeed.daemon.feeder.router import MAX_TURN_BYTES
from shardfeed.daemon.feeder.subscription import Subscription
from shardfeed.protocol.streams.cursor import Cursor
from shardfeed.protocol.streams.interface import uncached
from shardfeed.protocol.streams.tokens.kind import open_reader
from shardfeed.protocol.streams.tokens.reader import location_of
from shardfeed.protocol.streams.world import World
from shardfeed.protocol.wire.messages import decode
from shardfeed.protocol.wire.requests import ResolveRequest, SubscribeRequest, read_opened
from tests.support.clock import Clock

ALONE, START = World(), Cursor()


class Round(NamedTuple):
    shards: set
    warnings: str
    following: Cursor
    steps: list


class _Recorded:
    """Passes calls on to the service, and lists their names.

    A call that would wait gives a generator, which nobody runs: the test has already run the jobs.
    """

    def __init__(self, service, names):
        self._service, self._names = service, names

    def __getattr__(self, name):
        self._names.append(name)
        return getattr(self._service, name)


class Subscriptions:
    def __init__(self, jobs):
        config = jobs.context.config
        self._config = FeederConfig((), None, config.state_dir, config.root / "tokenized", ())
        self.clock, self.asked = Clock(), []
        self._service = _Recorded(jobs.service, self.asked)
        self._shared = WeakCache(), RecentAnswers(self.clock)

    def open(self, settings, world=ALONE, credit=1, compact=True, run=None, cursor=START):
        """Subscribe to the segment that begins at `cursor`, as a client does."""
        host = DaemonHost(self._config, self._service, *self._shared, settings, run)
        resolved = resolve(
            ResolveRequest(settings, world, cursor, run, None, cursor == START), host
        )
        request = SubscribeRequest(
            settings,
            world,
            cursor,
            resolved.snapshot,
            credit,
            False,
            False,
            run=run,
            receipt=resolved.receipt,
            compact=compact,
        )
        return Subscription(1, request, host, {}, None)

    def read_round(self, settings, cursor=START, run=None):
        """What a lone rank gets of the token round that begins at `cursor`."""
        subscription = self.open(settings, run=run, cursor=cursor, compact=False)
        (reply,) = subscription.take_turn(MAX_TURN_BYTES)
        opened = read_opened(decode(reply.frames[0]), {})
        location = location_of(str(self._config.shards_dir), f"{self._config.state_dir}/store")
        reader = open_reader(settings, opened.cursor, location, uncached)
        steps, cursors = list(reader.steps(opened.cursor, ALONE)), [opened.cursor]
        cursors += [opened.cursor._replace(offset=step.offset) for step in steps[:-1]]
        names = {name for at in cursors for name, _ in reader.origins(at, ALONE)}
        return Round(names, "\n".join(opened.warnings), steps[-1].following, steps)


def batches_of(subscription):
    """Return the batches that a subscription sends until its credit is used up."""
    replies = []
    while subscription.has_work:
        replies += subscription.take_turn(MAX_TURN_BYTES)
    return [reply for reply in replies if reply.samples]
