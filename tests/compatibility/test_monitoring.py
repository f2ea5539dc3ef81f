"""`status --json` and the metrics still say all that they said."""

import json
from itertools import count

import pytest

from tests.compatibility.comparing import lost
from tests.compatibility.roots import STREAMS, metrics, new_root
from tests.compatibility.running import answer, command, launched, serving
from tests.support import tokenizers
from tests.support.daemon import until

pytestmark = pytest.mark.slow


def test_status_with_trainers_and_problems(sides, daemons):
    seen = {}
    for name, side in sides.items():
        request = {"target": daemons[name].root, "streams": STREAMS, "shortcut": False}
        with launched(side, "trainer", **request, pause=True) as trainer:
            assert answer(trainer) == "paused"
            status = json.loads(command(side, "status", daemons[name].root, "--json").stdout)
        own = [row for row in status["subscribers"] if row["pid"] == trainer.pid]
        seen[name] = status | {"subscribers": own}
    assert len(seen["old"]["subscribers"]) == len(STREAMS)
    assert {problem["job"] for problem in seen["old"]["problems"]} == {"val", "calibration"}
    assert lost(seen["old"], seen["new"]) == []


def during_a_build(daemon):
    """A status that shows the tokenizer's build. If a build is missed, another is set off."""
    numbers = count()

    def caught():
        status = daemon.status()
        if status["jobs"]["bpe"]["state"] != "building":
            tokenizers.save(daemon.root, tokenizers.byte_level(f"text {next(numbers)}"))
            until(lambda: daemon.status()["jobs"]["bpe"] != status["jobs"]["bpe"])
        return "progress" in status["jobs"]["bpe"] and status

    status = until(caught, what="a build's progress")
    return {"root": status["root"], "progress": status["jobs"]["bpe"]["progress"]}


def test_status_of_an_empty_root_and_of_a_build(sides, tmp_path):
    empty, building = {}, {}
    for name, side in sides.items():
        with serving(side, new_root(tmp_path / name)) as daemon:
            empty[name], building[name] = daemon.status(), during_a_build(daemon)
    assert lost(empty["old"], empty["new"]) == []
    assert lost(building["old"], building["new"]) == []


def test_metrics_keep_their_types_names_and_labels(daemons):
    def scraped(daemon):
        """Once they have caught up with the builds, which is within a second."""
        errors = [one for one in daemon.status()["problems"] if one["level"] == "error"]
        found = metrics(daemon.root)
        ages = [key for key in found if key[1] == "shardfeed_output_age_seconds"]
        counted = found.get(("gauge", "shardfeed_problems", ("level", "error")))
        return counted == len(errors) and len(ages) >= 4 and found

    old = until(lambda: scraped(daemons["old"]), what="the old metrics")
    until(lambda: scraped(daemons["new"]), what="the new metrics")
    assert old.keys() - metrics(daemons["new"].root).keys() == set()
