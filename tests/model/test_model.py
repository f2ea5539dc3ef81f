"""The model-based test at its quick size. `python -m tests.model` runs it for longer."""

import pytest

from tests.model.histories import history
from tests.model.hosts import Hosts
from tests.model.replay import replay

pytestmark = pytest.mark.slow


def test_no_wrong_data_is_served_in_silence(tmp_path):
    with Hosts(tmp_path) as hosts:
        failure = replay(hosts, history(seed=1, least=1, most=1))
    if failure:
        raise AssertionError(
            f"Replay with python -m tests.model --replay FILE: {failure}"
        ) from failure.error
