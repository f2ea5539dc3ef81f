"""Encoding and decoding the messages of the wire."""

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardfeed
from shardfeed import ProtocolError, ShardfeedError, VersionMismatchError
from shardfeed.protocol.wire import messages


def test_golden_request():
    golden = bytes.fromhex("84 a176 02 a474797065 a6637265646974 a26964 07 a47570746f 10")
    assert messages.encode("credit", 7, {"upto": 16}) == golden
    assert messages.decode(golden) == {"v": 2, "type": "credit", "id": 7, "upto": 16}


def test_golden_array_header():
    golden = bytes.fromhex(
        "85 a176 02 a474797065 a56261746368 a26964 02 a6776569676874 cb3ff0000000000000"
        "a6617272617973 91 93 a6746f6b656e73 a33c6934 92 02 03"
    )
    assert (
        messages.encode("batch", 2, {"weight": 1.0}, {"tokens": np.zeros((2, 3), np.int32)})
        == golden
    )
    assert messages.described_arrays(messages.decode(golden)) == [("tokens", "<i4", [2, 3], 24)]


def test_a_version_mismatch_names_both_versions():
    with pytest.raises(VersionMismatchError, match=r"0\.2\.0 .* 2 .* version 9.* Upgrade"):
        messages.decode(msgpack.packb({"v": 9, "anything": "else"}))


@given(st.binary(max_size=40))
def test_noise_is_a_protocol_error(noise):
    with pytest.raises(ProtocolError):
        messages.decode(noise)


def test_an_object_array_is_never_described():
    with pytest.raises(ProtocolError):
        messages.described_arrays({"arrays": [["x", "|O", [1]]]})


@pytest.mark.parametrize("name", [name for name in shardfeed.__all__ if name.endswith("Error")])
def test_every_error_crosses_the_wire_as_itself(name):
    kind = getattr(shardfeed, name)
    error = messages.error_in(messages.error_body(kind("why")))
    assert (type(error), str(error)) == (kind, "why")
    assert isinstance(error, ShardfeedError)
