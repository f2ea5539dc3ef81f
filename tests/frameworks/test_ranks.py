"""Each framework on real gloo processes: what reaches the model is the plain stream, whatever the ranks."""

import shutil
from contextlib import ExitStack

import pytest

from tests.support import torchrun
from tests.support.daemon import free_port, until

torch = pytest.importorskip("torch")

from tests.frameworks.job import ACCUMULATED, STEPS  # noqa: E402
from tests.frameworks.models import Bigram, rows_of, same_weights, validation_loss  # noqa: E402

pytestmark = pytest.mark.slow

JOB = ["-m", "tests.frameworks.job"]
RESUMED_AT = 2


def results_in(folder, ranks):
    return [torch.load(folder / f"{rank}.pt") for rank in range(ranks)]


def in_order(results):
    """The rows of all ranks, batch by batch."""
    batches = [zip(one["rows"][::2], one["rows"][1::2], strict=True) for one in results]
    return [row for step in zip(*batches, strict=True) for batch in step for row in batch]


def require_right_loss(results, streams):
    model = Bigram()
    model.load_state_dict(results[0]["weights"])
    expected = validation_loss(model, streams.val())
    assert [one["loss"] for one in results] == pytest.approx([expected] * len(results), rel=1e-5)


@pytest.fixture(scope="module", params=["accelerate", "transformers", "lightning"])
def unbroken(request, served, tmp_path_factory):
    """A framework's name, and the folder of its job on two ranks."""
    pytest.importorskip("lightning" if request.param == "lightning" else "accelerate")
    folder = tmp_path_factory.mktemp(request.param)
    torchrun.run([*JOB, request.param, served.root, folder, folder / "saved"], 2)
    return request.param, folder


def test_two_ranks_train_on_the_stream(unbroken, streams):
    results = results_in(unbroken[1], 2)
    assert in_order(results) == rows_of(streams.train(), 2 * ACCUMULATED * STEPS)
    assert not same_weights(results[0]["weights"], Bigram().state_dict())
    require_right_loss(results, streams)


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_a_resume_loses_and_repeats_nothing(unbroken, served, streams, tmp_path, ranks):
    framework, folder = unbroken
    saved = shutil.copytree(folder / "saved", tmp_path / "saved")
    torchrun.run([*JOB, framework, served.root, tmp_path, saved, RESUMED_AT], ranks)
    results, plain = results_in(tmp_path, ranks), streams.train()
    rows_of(plain, 2 * ACCUMULATED * RESUMED_AT)
    assert in_order(results) == rows_of(plain, ranks * ACCUMULATED * (STEPS - RESUMED_AT))
    assert same_weights(results[0]["weights"], results_in(folder, 1)[0]["weights"]) == (ranks == 2)
    require_right_loss(results, streams)


def test_two_hosts_over_tcp_restart_after_one_is_lost(unbroken, served, tmp_path):
    framework, folder = unbroken
    job = [*JOB, framework, served.tcp, tmp_path, tmp_path / "saved"]

    def two_agents(stack, arguments, **second):
        options = {"port": free_port(), "hosts": 2}
        return [
            stack.enter_context(torchrun.agent(arguments, 1, host=host, **options, **variables))
            for host, variables in enumerate([{}, second])
        ]

    with ExitStack() as stack:
        first, second = two_agents(stack, job, HANG_AT=str(3 * ACCUMULATED + 1))
        until(lambda: (tmp_path / "hanging").exists() or second.poll() is not None, 200)
        assert second.poll() is None, second.finish()[1]
        torchrun.kill(second)
        assert first.finish()[0] != 0
    with ExitStack() as stack:
        for code, output in [one.finish() for one in two_agents(stack, [*job, RESUMED_AT])]:
            assert code == 0, output
    results, expected = results_in(tmp_path, 2), results_in(folder, 2)
    assert in_order(results) == in_order(expected)[2 * 2 * ACCUMULATED * RESUMED_AT :]
    assert same_weights(results[1]["weights"], expected[1]["weights"])


def test_a_dataset_that_would_be_sharded_twice_and_a_forgotten_rank(served, tmp_path):
    pytest.importorskip("accelerate")
    (tmp_path / "job.py").write_text(f"""
import os, accelerate, torch, shardfeed
from shardfeed.clients.torch import StreamDataset
client = shardfeed.Client({str(served.root)!r})
for dispatch in (True, False):
    config = accelerate.DataLoaderConfiguration(dispatch_batches=dispatch)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
    stream = client.tokens(8, 2, rank=accelerator.process_index, world_size=2, run="r1")
    loader = torch.utils.data.DataLoader(StreamDataset(stream), batch_size=1)
    try:
        next(iter(accelerator.prepare(loader)))
    except shardfeed.UsageError as error:
        print(error, flush=True)
del os.environ["WORLD_SIZE"]
try:
    client.tokens()
except shardfeed.UsageError as error:
    print(error, flush=True)
accelerator.end_training()
""")
    output = torchrun.run([tmp_path / "job.py"], 2)
    assert output.count("write Loader(stream)") == 4
    assert output.count("A torch process group of 2 is running, but no rank was given") == 2
