"""Fixtures for the tests of torch, accelerate, transformers and Lightning, all of which are slow."""

import gc
from functools import partial
from types import SimpleNamespace

import pytest

from shardfeed import Client
from tests.support.daemon import free_port, serving
from tests.support.root import Root, documents


def pytest_ignore_collect(config):
    """Leave this folder out of the quick tests unread, since importing the frameworks takes seconds."""
    return True if config.option.markexpr == "not slow" else None


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Hide the frameworks' own objects from the garbage collections that each training asks for."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="session")
def served(tmp_path_factory):
    """One daemon, whose token ids are below 64."""
    tcp = f"tcp://127.0.0.1:{free_port()}"
    root = Root(tmp_path_factory.mktemp("frameworks"))
    root.configure(server={"bind": tcp}, val={"docs_per_source": 4})
    root.calibration(samples=41)
    for number in range(2):
        root.shard(f"{number}.bin", documents(number, count=60, vocabulary=64))
    with serving(root) as daemon:
        yield SimpleNamespace(root=root, tcp=tcp, daemon=daemon)


@pytest.fixture
def streams(served):
    """A client of `served`, and functions that open a training stream and a validation stream."""
    with Client(served.root) as client:
        yield SimpleNamespace(
            client=client,
            train=partial(client.tokens, 8, 2, refresh_windows=20, epochs=None, run="r1"),
            val=partial(client.validation, 8, 3, run="r1"),
        )
