"""A feeder's subscriptions in the test's own process, with no socket."""

from shardfeed.daemon.feeder.control import FeederConfig
from shardfeed.daemon.feeder.host import DaemonHost
from shardfeed.daemon.feeder.router import MAX_TURN_BYTES
from shardfeed.daemon.feeder.sharing import SharedWork
from shardfeed.daemon.feeder.subscription import Subscription
from shardfeed.daemon.supervisor.resolver import Resolver
from shardfeed.protocol.cursor import Cursor
from shardfeed.protocol.requests import SubscribeRequest
from shardfeed.protocol.settings import Share

ALONE = Share()


class Subscriptions:
    def __init__(self, jobs):
        config = jobs.context.config
        self._config = FeederConfig((), None, config.state_dir, config.root / "tokenized", ())
        self._ask, self._work = Resolver(jobs.context).answer, SharedWork()

    def open(self, settings, share=ALONE, credit=1, compact=True):
        """To the first segment of the newest snapshot."""
        host = DaemonHost(self._config, self._ask, self._work, settings, None)
        request = SubscribeRequest(
            settings,
            share,
            Cursor(),
            host.newest(),
            credit,
            False,
            False,
            frozenset(),
            compact=compact,
        )
        return Subscription(1, request, host, {}, None)


def batches_of(subscription):
    """As far as its credit goes."""
    replies = []
    while subscription.has_work:
        replies += subscription.take_turn(MAX_TURN_BYTES)
    return [reply for reply in replies if reply.samples]
