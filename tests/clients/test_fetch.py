"""A copy that goes wrong leaves the file that was there."""

import hashlib

import numpy as np
import pytest

from shardfeed import Client, NotReadyError, ProtocolError, UnreachableError
from tests.support.scripted import answer, refusal

WHOLE = b"the new output"


@pytest.mark.parametrize(
    ("chunks", "cause"),
    [
        ([b"the new", b" 0utput"], "does not match its digest"),
        ([b"the new", b""], "ends at byte 7"),
    ],
)
def test_a_copy_that_is_altered_or_ends_early(scripted, tmp_path, chunks, cause):
    remaining = iter(chunks)
    described = {"version": "v", "size": len(WHOLE), "sha256": hashlib.sha256(WHOLE).hexdigest()}

    def script(request):
        arrays = {"data": np.frombuffer(next(remaining), np.uint8)}
        return [answer(request, "chunk", arrays, **described)]

    (tmp_path / "val.bin").write_bytes(b"the old one")
    with pytest.raises(ProtocolError, match=cause):
        Client(scripted(script).endpoint, timeout=10).fetch("val.bin", tmp_path)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"the old one"]


def test_a_copy_that_was_closed_to_others_stays_closed(scripted, tmp_path):
    described = {"version": "v", "size": len(WHOLE), "sha256": hashlib.sha256(WHOLE).hexdigest()}
    arrays = {"data": np.frombuffer(WHOLE, np.uint8)}
    daemon = scripted(lambda request: [answer(request, "chunk", arrays, **described)])
    (copy := tmp_path / "val.bin").touch(0o600)
    Client(daemon.endpoint, timeout=10).fetch("val.bin", copy)
    assert (copy.read_bytes(), copy.stat().st_mode & 0o777) == (WHOLE, 0o600)


def test_a_wait_that_runs_out_says_why(scripted, tmp_path):
    with pytest.raises(UnreachableError, match="shardfeed serve"):
        Client(tmp_path, timeout=0).fetch("val.bin", tmp_path)
    building = scripted(lambda request: [refusal(request, "not_ready", "It is building.")])
    with pytest.raises(NotReadyError, match="It is building"):
        Client(building.endpoint, timeout=1).fetch("val.bin", tmp_path)
