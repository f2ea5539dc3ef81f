"""Sets that release 0.1 compiled: the right ones keep their names, and the wrong ones leave service."""

import json
import os
from contextlib import closing

import pytest

from shardfeed.daemon.jobs.calibration.names import set_files
from shardfeed.daemon.store.catalog import Catalog
from tests.support.root import SampleSet
from tests.support.sets import build_set, land_lines

TEXT, QUERIES, DOCS = set_files("v6")


def as_release_0_1(root, left_behind=()):
    """Build the set, and leave in the catalog only what that release recorded."""
    served = build_set(root)
    with closing(Catalog(root / ".shardfeed")) as catalog:
        del catalog.table("set_landings", dict)["v6"]
        sets = catalog.table("sets", dict)
        row, result = sets["v6"], sets["v6"]["result"]
        files, settings = row["fingerprint"]
        snapshot = {key: result["snapshot"][key] for key in ("key", "samples", "width", "warnings")}
        sets["v6"] = row | {
            "fingerprint": (files, json.dumps(json.loads(settings)[:6])),
            "result": {
                "snapshot": snapshot,
                "stamps": result["stamps"],
                "left_behind": left_behind,
            },
        }
        catalog.save()
    return served


@pytest.mark.parametrize("is_chmodded", [False, True])
def test_a_right_set_keeps_its_name(root, is_chmodded):
    root.calibration()
    before = as_release_0_1(root)
    if is_chmodded:
        (root / TEXT).chmod(0o600)
    assert build_set(root) == before


def test_a_text_that_was_replaced_before_the_upgrade_waits(root):
    root.calibration()
    before = as_release_0_1(root)
    root.land(TEXT, SampleSet.make(seed=2).text.encode())
    after = build_set(root)
    assert (after.rows, after.status["waiting_for"]) == (before.rows, [QUERIES, DOCS])


def test_a_mismatched_set_is_not_served_until_it_is_vouched_for(root):
    root.calibration()
    before = as_release_0_1(root, left_behind=(QUERIES, DOCS))
    for file in (QUERIES, DOCS):
        refused = build_set(root)
        assert (refused.rows, f"{DOCS} did not change" in refused.problems) == (None, True)
        os.utime(root / file, (1, 1))
    assert build_set(root) == before


def test_a_set_that_is_now_rejected_is_not_the_last_good_one(root):
    land_lines(root.configure(calibration={"bos": 2}), [[1, 9]])
    as_release_0_1(root)
    (root / "shardfeed.toml").unlink()
    assert build_set(root).rows is None
    land_lines(root, [[1, 8, 9]])
    assert build_set(root).rows is None
    land_lines(root, [[2, 9]])
    assert build_set(root).rows == [[2, 7, 9, 1]]
    assert len(root.stored("calibration")) == 2
