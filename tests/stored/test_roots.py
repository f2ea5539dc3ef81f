"""Today's daemon, started on a root that a release left, gives what that release gave."""

import pytest

from tests.stored.archives import FIRST_RELEASE, releases_with, unpack
from tests.stored.checks import assert_as_recorded
from tests.stored.results import in_service
from tests.support.daemon import until
from tests.support.root import documents

pytestmark = pytest.mark.slow


ARCHIVES = [
    (release, name)
    for name in (
        "mixed_runs",
        "renamed_shard",
        "lowered_holdout",
        "unmounted_shards",
        "other_settings",
    )
    for release in releases_with(name)
    if (release, name) != (FIRST_RELEASE, "other_settings")  # test_first_release.py checks this one
]


@pytest.mark.parametrize(("release", "name"), ARCHIVES)
def test_an_upgraded_root_gives_what_it_gave(tmp_path, serve, release, name):
    root, expected = unpack(release, name, tmp_path)
    assert_as_recorded(serve(root), expected)


@pytest.mark.parametrize("release", releases_with("bad_inputs"))
def test_the_last_good_builds_outlive_bad_inputs_and_an_upgrade(tmp_path, serve, release):
    root, expected = unpack(release, "bad_inputs", tmp_path)
    daemon = serve(root)
    assert_as_recorded(daemon, expected)

    # The rejected shard's head is still known by itself, and not only as a part of val.bin.
    before = root.val
    root.shard("late.bin", documents(20, 20))
    until(lambda: root.val != before, what="a val.bin with the late shard")
    daemon.settle()
    assert in_service(daemon)["sources"] == expected["in_service"]["sources"] | {"late.bin": 3}
