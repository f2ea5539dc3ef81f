"""What the table of shards costs one rank of a large job: once a round, and in `state_dict()`."""

from functools import partial

from tests.support.daemon import Daemon
from tests.support.relay import Relay
from tests.tools.benchmarks.jobs import job, round_steps
from tests.tools.benchmarks.measuring import medians, show
from tests.tools.benchmarks.ways import daemons, ways_to
from tests.tools.benchmarks.workloads import SPARSE_VAL, bind_tcp, sparse_root

ROUNDS = 4


def show_round(folder, many, ranks, runs):
    """The table's cost is what a round costs on `many`, with its 10,000 shards, beyond one on 10."""
    few = sparse_root(folder / "few", 10)
    endpoints = {"few": bind_tcp(few), "many": bind_tcp(many)}
    with Daemon(few), Daemon(many):
        for way, path in (("TCP", None), ("shortcut", folder / "relay")):
            measures = {name: partial(_round, tcp, path, ranks) for name, tcp in endpoints.items()}
            small, large = medians(runs, **measures).values()
            for name, unit, scale in (("bytes", "KB", 1e-3), ("CPU", "ms", 1e3)):
                detail = f"{large[name] * scale:,.1f} against {small[name] * scale:,.1f} {unit}"
                measure = f"A rank's {name} a round, 10,000 shards / 10, by {way}"
                table = f"; the table: {(large[name] - small[name]) * scale:,.1f} {unit}"
                show(measure, large[name] / small[name], detail + table)


def _round(tcp, path, ranks):
    """A round's trainer CPU, and its bytes both ways. The first round is left out.

    The relay counts the bytes. If it listens at a `path`, the client takes the shortcut.
    """
    steps = round_steps(ranks)
    with Relay(tcp, path=path) as relay, job(relay.endpoint, ranks, 1) as tell:
        tell(f"steps {steps}")
        before = sum(relay.carried.values())
        (taken,) = tell(f"steps {ROUNDS * steps}")
        carried = sum(relay.carried.values()) - before
    if path:
        path.unlink()
    return {"bytes": carried / ROUNDS, "CPU": taken["cpu"] / ROUNDS}


def show_state_dict(folder, ranks, runs, release):
    ways = ways_to(sparse_root(folder / "saved", 5000), release, val=SPARSE_VAL)

    def a_call(way):
        """The mean of a call after every step, so work that waits for a round's end counts too."""
        steps = ROUNDS * round_steps(ranks)
        with job(way.target, ranks, 1, python=way.python, saving=True) as tell:
            return tell(f"steps {steps}")[0]["saving"] / steps

    measures = {name: partial(a_call, way) for name, way in ways.items() if "same host" in name}
    with daemons(ways):
        seconds = medians(runs, **measures)
    show("state_dict() at 5,000 shards, in ms", seconds["same host"] * 1000)
    if release:
        ratio = seconds["same host"] / seconds["released, same host"]
        show("state_dict() at 5,000 shards / released", ratio, at_most=1)
