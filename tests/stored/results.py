"""What a daemon gives, as plain JSON. The recorder and the tests both ask through this module."""

import hashlib
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import tokenizers

from tests.support.batches import digests

ENCODER = "tokenizer.enc.bin"
RECORDED_TOKENIZERS = "0.23.3"
"""The version of tokenizers that the recorded encoder files name."""


def open_stream(client, kind, state=None, allow=None, **arguments):
    stream = getattr(client, kind)(**arguments)
    if allow:
        stream.load_state_dict(state, allow=allow)
    elif state:
        stream.load_state_dict(state)
    return stream


def batches(client, streams):
    """The digests of all the batches of each stream. `streams` has arguments of `open_stream`."""
    return {name: digests(open_stream(client, **stream)) for name, stream in streams.items()}


def in_service(daemon):
    """The names and sizes of what is current."""
    status = daemon.status()
    corpus = status["corpus"] or {}
    return {
        "val": status["jobs"]["val"]["version"],
        "bpe": status["jobs"]["bpe"]["version"],
        "sources": {one["name"]: one["documents"] for one in status["sources"]},
        "corpus": [corpus.get(key) for key in ("snapshot", "shards", "tokens")],
        "sets": {one["name"]: [one["snapshot"], one["samples"]] for one in status["sets"]},
    }


def file_digest(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def outputs(root):
    """The digest of val.bin, its manifest, the table and the encoder file, whatever their names."""
    paths = [*root.path.glob("*.bin"), *root.path.glob("*.json")]
    by_name = {path.name: file_digest(path) for path in sorted(paths)}
    if ENCODER in by_name:
        # The file names the version of tokenizers that made it, and that may differ from the recording's.
        installed, recorded = tokenizers.__version__.encode(), RECORDED_TOKENIZERS.encode()
        by_name[ENCODER] = _encoder_digest(root, lambda about: about.replace(installed, recorded))
    return by_name


def encoder_tables(root):
    """The digest of the encoder file without its `about`, which only says what it was made by."""
    return _encoder_digest(root, lambda _: b"") if (root / ENCODER).exists() else None


def _encoder_digest(root, change_about):
    from shardfeed.daemon.jobs.encoder.layout import EncoderFile  # the first release has none

    file = EncoderFile.unpack((root / ENCODER).read_bytes())
    return hashlib.sha256(replace(file, about=change_about(file.about)).pack()).hexdigest()


def fetched(client, name, version=None):
    """The version and the digest of an output that the daemon sends."""
    with TemporaryDirectory() as folder:
        return [client.fetch(name, folder, version), file_digest(Path(folder, name))]
