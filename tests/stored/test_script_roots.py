"""The three scripts' users get the bytes and the rows that each release gave them."""

import pytest

from tests.stored.archives import releases_with, unpack
from tests.stored.checks import assert_same_batches, assert_same_versions
from tests.stored.results import ENCODER, encoder_tables, outputs
from tests.stored.script_roots import example_configuration

pytestmark = pytest.mark.slow

CONFIGURED, UNCONFIGURED = "scripts_with_the_example_configuration", "scripts_with_no_configuration"


def assert_same_results(daemon, expected):
    assert_same_versions(daemon, expected)
    ignored = {ENCODER: None}  # its tables are compared by themselves
    assert outputs(daemon.root) | ignored == expected["outputs"] | ignored
    assert_same_batches(daemon.root, expected["streams"], expected["batches"])


@pytest.mark.parametrize("release", releases_with(UNCONFIGURED))
def test_with_no_configuration(tmp_path, serve, release):
    root, expected = unpack(release, UNCONFIGURED, tmp_path)
    assert_same_results(serve(root), expected)


@pytest.mark.parametrize("release", releases_with(CONFIGURED))
@pytest.mark.parametrize("example", ["the release's", "today's"])
def test_with_the_example_configuration(tmp_path, serve, release, example):
    root, expected = unpack(release, CONFIGURED, tmp_path)
    if example == "today's":
        root.land("shardfeed.toml", example_configuration())
    assert_same_results(serve(root), expected)
    assert encoder_tables(root) == expected["encoder_tables"] is not None
