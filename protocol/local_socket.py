"""How a client finds the daemon's local socket from the data root."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

POINTER_NAME = ".shardfeed-socket"
DEFAULT_STATE_DIR = ".shardfeed"
SOCKET_NAME = "daemon.sock"
MAX_SOCKET_PATH = 103  # macOS; Linux allows 107


def pointer_text(root: Path, socket: Path, group: str) -> bytes:
    """A socket below the root is named relative to it, so that it holds in a container's mount."""
    shown = socket.relative_to(root) if socket.is_relative_to(root) else socket
    return json.dumps({"socket": str(shown), "group": group}).encode() + b"\n"


def follow_pointer(root: Path) -> tuple[Path, str | None]:
    """The socket's path and group. With no usable pointer, the default path."""
    try:
        pointer = json.loads((root / POINTER_NAME).read_bytes())
        return root / pointer["socket"], str(pointer["group"])
    except (OSError, ValueError, TypeError, KeyError):
        return root / DEFAULT_STATE_DIR / SOCKET_NAME, None


@contextmanager
def short_path(socket: Path) -> Iterator[str]:
    """A path to `socket` that fits a socket address: through a link, where the folder is deep."""
    if len(os.fsencode(socket)) <= MAX_SOCKET_PATH:
        yield str(socket)
        return
    # Not $TMPDIR, which may be just as deep.
    with tempfile.TemporaryDirectory(prefix="shardfeed-", dir="/tmp") as folder:
        link = Path(folder, "to")
        link.symlink_to(socket.parent)
        yield str(link / socket.name)
