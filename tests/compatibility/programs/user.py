"""Uses each part of the released API once, and tells what came of it."""

import hashlib
import os
from contextlib import closing
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import shardfeed
from shardfeed import Client
from tests.compatibility.programs import run
from tests.support.batches import digest, digests


def streams(client):
    first = next(client.calibration("v6", 200))
    check = next(client.validation(8, 2))
    with client.tokens(8, 2, epochs=None, prefetch=2) as stream:
        start = next(stream)
        stream.skip_to_epoch(2)
        skipped = [stream.epoch, *digests(islice(stream, 2))]
        stream.close()
        reopened = digest(next(stream))
    return {
        "types": [isinstance(first, shardfeed.Batch), isinstance(stream, shardfeed.Stream)],
        "info": [isinstance(check.info, shardfeed.BatchInfo), check.info._asdict()],
        "skipped": [skipped, reopened],
        "defaults": digests([*client.calibration("v6"), *client.validation()]),
        "set": digests(client.calibration(sets=["v6"], snapshot=first.info.snapshot)),
        "corpus": digests(client.tokens(seq_len=64, batch_size=2, snapshot=start.info.snapshot)),
        "val": digests(client.validation(seq_len=64, batch_size=2, version=check.info.snapshot)),
    }


def events(client):
    """Up to the first of each that the root is known to have."""
    wanted = {"val.bin", "tokenizer.bpe.bin", "v6", "v7", "short.bin"}
    seen = {}
    with closing(client.events()) as following:
        while wanted - seen.keys():
            kind, name, version, level, message = next(following)
            seen[Path(name).name] = [kind, level, bool(message) if level else version]
    return {name: seen[name] for name in wanted}


def fetches(client):
    seen = {}
    with TemporaryDirectory() as folder:
        for name in ("val.bin", "val.json", "tokenizer.bpe.bin"):
            version, copy, progress = client.fetch(name, folder), Path(folder, "copy"), {}
            client.fetch(name, copy, version, progress=progress.__setitem__)
            copies = copy.read_bytes(), Path(folder, name).read_bytes()
            seen[name] = [version, max(progress), *(hashlib.sha256(c).hexdigest() for c in copies)]
    return seen


def errors(client, root):
    ended = client.validation()
    list(ended)
    mistakes = {
        "UsageError": lambda: client.tokens(rank=1),
        "StateError": lambda: client.tokens().load_state_dict(ended.state_dict()),
        "StreamExhaustedError": lambda: iter(ended),
        "UnreachableError": lambda: Client(f"ipc://{root}/none.sock", 0).status(),
        "UnknownNameError": lambda: next(client.calibration("nothing")),
        "RejectedInputError": lambda: next(client.calibration("bad")),
        "SnapshotGoneError": lambda: next(client.validation(version="0" * 16)),
    }
    caught = []
    for name, mistake in mistakes.items():
        try:
            mistake()
        except getattr(shardfeed, name):
            caught.append(name)
    return {name: name in caught for name in mistakes}


def main(root):
    os.environ["SHARDFEED_ENDPOINT"] = root
    with Client() as client, closing(Client(target=[root], timeout=None)) as listed:
        return {
            "streams": streams(client),
            "events": events(listed),
            "fetches": fetches(listed),
            "errors": errors(client, root),
        }


if __name__ == "__main__":
    run(main)
