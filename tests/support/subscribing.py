"""A feeder's subscriptions in the test's own process, with no socket."""

from shardfeed.daemon.feeder.control import FeederConfig, PinQuestion
from shardfeed.daemon.feeder.host import DaemonHost
from shardfeed.daemon.feeder.opening import resolve
from shardfeed.daemon.feeder.router import MAX_TURN_BYTES
from shardfeed.daemon.feeder.sharing import RecentAnswers, SharedWork
from shardfeed.daemon.feeder.subscription import Subscription
from shardfeed.daemon.store.pins import Pins
from shardfeed.daemon.supervisor.pinning import answer_about_pins
from shardfeed.daemon.supervisor.resolver import Resolver
from shardfeed.protocol.cursor import Cursor
from shardfeed.protocol.requests import ResolveRequest, SubscribeRequest
from shardfeed.protocol.settings import Share
from shardfeed.protocol.streams.interface import SnapshotWanted
from tests.support.clock import Clock

ALONE = Share()


class Subscriptions:
    def __init__(self, jobs):
        config = jobs.context.config
        self._config = FeederConfig((), None, config.state_dir, config.root / "tokenized", ())
        self._resolver, self._pins = Resolver(jobs.context), Pins(config.state_dir)
        self.clock, self.asked = Clock(), []
        self._shared = SharedWork(), RecentAnswers(self.clock)

    def _ask(self, question):
        self.asked.append(question)
        if isinstance(question, PinQuestion):
            return answer_about_pins(self._pins, question)
        return self._resolver.answer(question)

    def open(self, settings, share=ALONE, credit=1, compact=True, run=None):
        """To the first segment, as a client opens it."""
        host = DaemonHost(self._config, self._ask, *self._shared, settings, run)
        wanted = SnapshotWanted(0, 0, share.world_size, None)
        resolved = resolve(ResolveRequest(settings, wanted, run, None), host)
        request = SubscribeRequest(
            settings,
            share,
            Cursor(),
            resolved.snapshot,
            credit,
            False,
            False,
            frozenset(),
            run=run,
            mark=resolved.mark,
            compact=compact,
        )
        return Subscription(1, request, host, {}, None)


def batches_of(subscription):
    """As far as its credit goes."""
    replies = []
    while subscription.has_work:
        replies += subscription.take_turn(MAX_TURN_BYTES)
    return [reply for reply in replies if reply.samples]
