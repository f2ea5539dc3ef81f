"""A volume that can be made to hang: every call on a path below it then blocks, in any process."""

import os
import sys
import threading
import time
from pathlib import Path

from tests.support.startup import with_code

_UNAUDITED = "stat", "lstat", "access", "readlink", "statvfs"


class Volume:
    def __init__(self, path, folder):
        """`folder` holds this class's own files, and must lie outside the volume at `path`."""
        self._flag, self._blocked = folder / "flag", folder / "blocked"
        call = f"install({str(path)!r}, {str(self._flag)!r}, {str(self._blocked)!r})"
        self.environment = with_code(folder, f"from {__name__} import install\n{call}")
        self._blocked.mkdir()

    def hang(self):
        self._flag.touch()

    def recover(self):
        self._flag.unlink(missing_ok=True)

    def blocked_threads(self, pid):
        return len(list(self._blocked.glob(f"{pid}-*")))


def install(volume, flag, blocked):
    def block(path):
        if isinstance(path, str | bytes | Path) and is_on_volume(path) and os.path.exists(flag):
            Path(blocked, f"{os.getpid()}-{threading.get_ident()}").touch()
            while os.path.exists(flag):
                time.sleep(0.1)

    def is_on_volume(path):
        return f"{os.fsdecode(path)}/".startswith(f"{volume}/")

    def blocking(call):
        def blocking_call(path, *arguments, **options):
            block(path)
            return call(path, *arguments, **options)

        return blocking_call

    def on_audit(event, details):
        if details and (event == "open" or event.startswith("os.")):
            block(details[0])

    for name in _UNAUDITED:
        setattr(os, name, blocking(getattr(os, name)))
    sys.addaudithook(on_audit)
