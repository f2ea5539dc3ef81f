"""One real daemon that serves the tests of a file in turn, because a start costs more than most tests.

Each test gets the root with no inputs and the first configuration, lands its own files, and calls
`serve`. It may stop, kill or restart the daemon. What an earlier test left in the state folder is still
there: stored objects, sets whose files have gone, and pins. So each test needs run names of its own.
"""

import shutil

from shardfeed import Client
from tests.support.daemon import Daemon, free_port
from tests.support.root import QUICK_WATCH, Root

_KEPT = {"shardfeed.toml", "tokenized", "val.bin", "val.json"}


class SharedDaemon(Daemon):
    def __init__(self, path):
        super().__init__(Root(path))
        self.endpoint = f"tcp://127.0.0.1:{free_port()}"

    def clear(self):
        """Remove the last test's inputs and settings, and close the streams of its client."""
        self.client.close()
        self.client = Client(self.root, timeout=60)
        inputs = [path for path in self.root.path.glob("[!.]*") if path.name not in _KEPT]
        for path in [*inputs, *self.root.path.glob("tokenized/*")]:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
        (self.root / "tokenized").mkdir(exist_ok=True)
        self.root.sections.clear()
        self.root.configure(watch=QUICK_WATCH, server={"bind": [self.endpoint], "feeders": 1})

    def serve(self):
        """Wait until the daemon serves the files and the configuration that the root has now."""
        if not self.process or self.process.poll() is not None:
            return self.start()
        self.status()  # SIGHUP would end a daemon that is still starting
        self.reload()
        # A new stream has its files scanned, and waits until they are built.
        with Client(self.root, timeout=60) as client:
            if any(self.root.path.glob("tokenized/*")):
                next(client.validation(1))
            for path in self.root.path.glob("*_tokenize.txt"):
                next(client.calibration(path.name.removesuffix("_tokenize.txt")))
        self.settle()
        return self
