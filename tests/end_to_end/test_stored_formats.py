"""What an earlier release stored must open whole.

Each archive in `stored/` is a root as a release left it, with two versions of everything. Its
`expected.json` has stream states from the first versions, and the batches that followed them.
Never regenerate an archive: add one for each new format.
"""

import json
import tarfile
from pathlib import Path

import pytest

from tests.support.batches import digests
from tests.support.daemon import shardfeed
from tests.support.root import Root


def streams(client):
    return [
        client.calibration("v6", 100, seed=3, run="kept"),
        client.tokens(8, 2, refresh_windows=15, seed=3, run="kept"),
        client.validation(8, 2, run="kept"),
    ]


@pytest.mark.parametrize("archive", ["format-1.tar.gz"])
def test_a_stored_root_opens_whole(tmp_path, serve, archive):
    with tarfile.open(Path(__file__).with_name("stored") / archive) as stored:
        for member in filter(tarfile.TarInfo.isfile, stored):
            Root(tmp_path).land(member.name, stored.extractfile(member).read())
    root = Root(tmp_path)
    expected, manifest = json.loads((root / "expected.json").read_text()), root.manifest
    assert "matches val.json" in shardfeed("inspect", root / "val.bin").stdout
    daemon = serve(root)
    assert "warning" not in daemon.log
    assert (root.manifest, daemon.snapshot()) == (manifest, expected["snapshot"])
    assert list(map(digests, streams(daemon.client))) == expected["batches"]
    for stream, state, batches in zip(
        streams(daemon.client), expected["states"], expected["batches"], strict=True
    ):
        stream.load_state_dict(state)
        assert digests(stream) == batches[2:]
