"""Reads streams to their ends, and tells what it got."""

import os

from shardfeed import Client
from tests.compatibility.programs import run
from tests.support.batches import digest
from tests.support.daemon import until


class Reader:
    def __init__(self, client, kind, state=None, **arguments):
        self.stream = getattr(client, kind)(**arguments)
        if state is not None:
            self.stream.load_state_dict(state)
        self.identity = os.getpid(), kind, arguments.get("run"), arguments.get("rank", 0)
        self.seen = {"batches": [], "states": [self.stream.state_dict()]}

    def take(self):
        if (batch := next(self.stream, None)) is not None:
            self.seen["batches"].append([*batch.info, digest(batch)])
            self.seen["states"].append(self.stream.state_dict())
        return batch is not None


def note_shortcuts(client, readers):
    """Ask the daemon how each reader got its first batch."""

    def reported():
        ways = {
            (row["pid"], row["kind"], row["run"], row["rank"]): row["shortcut"]
            for row in client.status()["subscribers"]
            if row["step"]
        }
        return all(reader.identity in ways for reader in readers) and ways

    ways = until(reported, what="each stream's report")
    for reader in readers:
        reader.seen["shortcut"] = ways[reader.identity]


def main(target, streams, pause=False, **options):
    """With `pause`, it stops after a batch of each stream, says so, and waits for a line."""
    with Client(target, **options) as client:
        readers = {name: Reader(client, **stream) for name, stream in streams.items()}
        if pause:
            for reader in readers.values():
                reader.take()
            note_shortcuts(client, readers.values())
            print('"paused"', flush=True)
            input()
        for reader in readers.values():
            while reader.take():
                pass
    return {name: reader.seen for name, reader in readers.items()}


if __name__ == "__main__":
    run(main)
