"""What a mixture's shards keep from one epoch to the next, on the planners alone."""

from tests.support.planning import PlannedJob, settings_of


def test_a_shard_that_is_rewritten_between_epochs_waits_for_the_rest_of_its_pass(tmp_path):
    settings = settings_of({"a*": 1, "b*": 1}, exhausted="stop")
    one = PlannedJob(tmp_path, {"a0": 30, "a1": 30, "b0": 10}, settings)
    assert {name for name, _ in one.take()} == {"a0", "a1", "b0"}
    one.windows["a1"] = 31
    assert {name for name, _ in one.take(epochs=3)} == {"a0", "b0"}
    assert "a1" in {name for name, _ in one.take(epochs=4)}
