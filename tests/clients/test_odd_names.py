"""Any name or path either works, or gets an error that says what is wrong with it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardfeed import Client, UnknownNameError, UsageError
from shardfeed.protocol.text import distinct_labels, printable

ARGUMENTS = {
    "target": lambda _, text: Client(text),
    "ipc target": lambda _, text: Client(f"ipc://{text}"),
    "tcp target": lambda _, text: Client(f"tcp://{text}:1"),
    "home of target": lambda _, text: Client(f"~{text}"),
    "key": lambda _, text: Client("tcp://127.0.0.1:1", server_key=text, secret_key=text),
    "set": lambda client, text: client.calibration(["v6", text]),
    "run": lambda client, text: client.tokens(run=text),
    "snapshot": lambda client, text: client.tokens(snapshot=text),
    "version": lambda client, text: client.validation(version=text),
    "fetch name": lambda client, text: client.fetch(text),
    "fetch path": lambda client, text: client.fetch("val.bin", text),
    "fetch version": lambda client, text: client.fetch("val.bin", version=text),
}


@pytest.mark.parametrize("text", ["a\0b", "a\ud800", "\udc7fa", "ab\udfff"], ids=ascii)
@pytest.mark.parametrize("argument", ARGUMENTS)
def test_what_is_not_text(tmp_path, argument, text):
    with pytest.raises(UsageError) as caught:
        ARGUMENTS[argument](Client(tmp_path, timeout=0), text)
    assert str(caught.value).isprintable()


@pytest.mark.parametrize("path", [5, "x" * 5000], ids=["a number", "too long"])
def test_a_path_that_cannot_be_written(tmp_path, path):
    with pytest.raises(UsageError, match="path"):
        Client(tmp_path, timeout=0).fetch("val.bin", path)


@pytest.mark.slow
def test_bytes_that_are_not_utf_8_reach_the_daemon(served, tmp_path):
    link = tmp_path / "r\udcff"
    try:
        link.symlink_to(served.root.path)
    except OSError:
        pytest.skip("this file system takes only UTF-8 names")
    with Client(link) as client:
        assert len(next(client.calibration("v7", run="a\udcff"))["idx"]) == 3
        with pytest.raises(UnknownNameError, match=r"v\\udcff"):
            next(client.calibration("v\udcff"))


def test_labels_of_names_that_are_shown_alike():
    assert distinct_labels(["a\tb", "a\\tb", "c\n", "é"]) == {
        "a\tb": "a\\tb/a%09b",
        "a\\tb": "a\\tb",
        "c\n": "c\\n",
        "é": "é",
    }


@given(
    st.sets(st.lists(st.sampled_from(["\t", "\\t", "\udcff", "\\udcff"]), max_size=2).map("".join))
)
def test_labels_are_distinct_text(names):
    labels = distinct_labels(names)
    assert len(set(labels.values())) == len(names)
    for name, label in labels.items():
        assert label.isprintable()
        assert label.partition("/")[0] == printable(name)
        assert label == name or not name.isprintable()
