"""What a daemon gives, as plain JSON. The recorder and the tests both ask through this module."""

import hashlib
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support.batches import digests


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
    return {path.name: file_digest(path) for path in sorted(paths)}


def encoder_tables(root):
    """The digest of the encoder file without its `about`, which only says what it was made by."""
    if not (path := root / "tokenizer.enc.bin").exists():
        return None
    from shardfeed.daemon.jobs.encoder.layout import EncoderFile  # the first release has none

    tables = replace(EncoderFile.unpack(path.read_bytes()), about=b"")
    return hashlib.sha256(tables.pack()).hexdigest()


def fetched(client, name, version=None):
    """The version and the digest of an output that the daemon sends."""
    with TemporaryDirectory() as folder:
        return [client.fetch(name, folder, version), file_digest(Path(folder, name))]
