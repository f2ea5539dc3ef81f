"""The model-based test at its quick size. `python -m tests.tools.model` runs it for longer."""

import pytest

from tests.tools.model.histories import history
from tests.tools.model.hosts import Hosts
from tests.tools.model.replay import replay

pytestmark = pytest.mark.slow


def test_no_wrong_data_is_served_in_silence(tmp_path):
    with Hosts(tmp_path) as hosts:
        failure = replay(hosts, history(seed=8, least=1, most=1))
    if failure:
        raise AssertionError(
            f"Replay with python -m tests.tools.model --replay FILE: {failure}"
        ) from failure.error
