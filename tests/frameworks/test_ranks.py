"""Each framework on real gloo processes: what reaches the model is the plain stream, whatever the ranks.

The fixtures launch job.py, once for each layout of ranks, and the tests check the results that it left.
"""

import shutil
from contextlib import ExitStack
from itertools import repeat

import pytest

from tests.support import torchrun
from tests.support.daemon import free_port, until

pytest.importorskip("accelerate")
pytest.importorskip("lightning")

import torch

from tests.frameworks import accumulating
from tests.frameworks.job import ACCUMULATED, FRAMEWORKS, SCENARIOS, STEPS
from tests.frameworks.models import (
    SAMPLES,
    Bigram,
    equal_counts,
    rows_of,
    same_weights,
    validation_loss,
)

pytestmark = pytest.mark.slow

JOB = ["-m", "tests.frameworks.job"]
RESUMED_AT = 2


def results_in(folder, ranks):
    return [torch.load(folder / f"{rank}.pt") for rank in range(ranks)]


def in_order(results):
    """Return the rows of all ranks, batch by batch."""
    batches = [zip(one["rows"][::2], one["rows"][1::2], strict=True) for one in results]
    return [row for step in zip(*batches, strict=True) for batch in step for row in batch]


def require_right_loss(results, streams):
    model = Bigram()
    model.load_state_dict(results[0]["weights"])
    expected = validation_loss(model, streams.val())
    assert [one["loss"] for one in results] == pytest.approx([expected] * len(results), rel=1e-5)


def require_right_resume(results, streams):
    """Check that a resume from the job of two ranks has lost no row, and repeated none."""
    plain = streams.train()
    rows_of(plain, 2 * ACCUMULATED * RESUMED_AT)
    assert in_order(results) == rows_of(plain, len(results) * ACCUMULATED * (STEPS - RESUMED_AT))
    require_right_loss(results, streams)


def copy_checkpoints(source, destination, frameworks):
    for name in frameworks:
        shutil.copytree(source / name / "checkpoints", destination / name / "checkpoints")


@pytest.fixture(scope="module")
def unbroken(served, tmp_path_factory):
    """The folder of a job that ran every scenario from its start, on two ranks."""
    folder = tmp_path_factory.mktemp("unbroken")
    torchrun.run([*JOB, served.root, folder, *SCENARIOS], 2)
    return folder


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_two_ranks_train_on_the_stream(unbroken, streams, framework):
    results = results_in(unbroken / framework, 2)
    assert in_order(results) == rows_of(streams.train(), 2 * ACCUMULATED * STEPS)
    assert not same_weights(results[0]["weights"], Bigram().state_dict())
    require_right_loss(results, streams)


def test_two_ranks_that_accumulate_end_as_one_process_with_one_batch_a_step(unbroken, streams):
    sets = accumulating.sets_with_filler(streams.client, 2)
    counts = equal_counts(sets, 2, repeat(accumulating.ACCUMULATED))
    plain, with_term = (accumulating.worked_out(streams.client, term) for term in (False, True))
    expected = dict.fromkeys(FRAMEWORKS, counts) | {"FSDP2": plain}
    expected |= {kind.__name__: with_term for kind in accumulating.WITH_A_TERM}
    for results in results_in(unbroken / "accumulation", 2):
        metrics = results.pop("metrics")
        torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-5)
        for part in ("train", "eval"):
            samples = metrics[f"{part}_samples_per_second"] * metrics[f"{part}_runtime"]
            assert samples == pytest.approx(SAMPLES, abs=0.45)


def test_a_dataset_that_would_be_sharded_twice_is_refused_on_every_rank(unbroken):
    for errors in results_in(unbroken / "sharded_twice", 2):
        assert ["write Loader(stream)" in error for error in errors] == [True, True]


def test_a_forgotten_rank_is_refused_in_a_process_group(unbroken):
    for error in results_in(unbroken / "forgotten_rank", 2):
        assert "A torch process group of 2 is running, but no rank was given" in error


@pytest.fixture(scope="module", params=[1, 3], ids=["1 rank", "3 ranks"])
def resized(request, unbroken, served, tmp_path_factory):
    """The folder of a job that resumed each framework on another number of ranks, and that number."""
    folder, ranks = tmp_path_factory.mktemp("resized"), request.param
    copy_checkpoints(unbroken, folder, FRAMEWORKS)
    torchrun.run([*JOB, served.root, folder, *FRAMEWORKS], ranks, RESUME_AT=str(RESUMED_AT))
    return folder, ranks


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_resume_on_other_ranks_loses_and_repeats_nothing(unbroken, resized, streams, framework):
    folder, ranks = resized
    results, expected = results_in(folder / framework, ranks), results_in(unbroken / framework, 2)
    require_right_resume(results, streams)
    assert not same_weights(results[0]["weights"], expected[0]["weights"])


def two_hosts(stack, arguments, first, second):
    """Start two agents of one rank each. `first` and `second` are their environment variables."""
    options = {"port": free_port(), "hosts": 2}
    return [
        stack.enter_context(torchrun.agent(arguments, 1, host=host, **options, **variables))
        for host, variables in enumerate([first, second])
    ]


@pytest.fixture(scope="module")
def restarted(unbroken, served, tmp_path_factory):
    """The folder of a job on two hosts, over TCP, that was restarted after one host was killed.

    The host is killed in the middle of a step under transformers, whose checkpoints are then resumed.
    The other frameworks resume from those of the unbroken job.
    """
    folder = tmp_path_factory.mktemp("restarted")
    job = [*JOB, served.tcp, folder]
    with ExitStack() as stack:
        hanging = {"HANG_AT": str(3 * ACCUMULATED + 1)}
        survivor, lost = two_hosts(stack, [*job, "transformers"], {}, hanging)
        until(lambda: (folder / "transformers/hanging").exists() or lost.poll() is not None, 200)
        assert lost.poll() is None, lost.finish()[1]
        torchrun.kill(lost)
        assert survivor.finish()[0] != 0
    copy_checkpoints(unbroken, folder, ["lightning", "accelerate"])
    with ExitStack() as stack:
        resuming = {"RESUME_AT": str(RESUMED_AT)}
        for host in two_hosts(stack, [*job, *FRAMEWORKS], resuming, resuming):
            code, output = host.finish()
            assert code == 0, output
    return folder


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_two_hosts_over_tcp_resume_to_the_same_weights(unbroken, restarted, streams, framework):
    results, expected = results_in(restarted / framework, 2), results_in(unbroken / framework, 2)
    require_right_resume(results, streams)
    for rank in range(2):
        assert same_weights(results[rank]["weights"], expected[rank]["weights"])
