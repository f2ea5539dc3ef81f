"""How a client finds a daemon: its local socket, its TCP address and its CURVE keys.

A daemon writes a small pointer file into its data root, which says where its local socket is. So a
client on the same host needs to know only the root.
"""

import ipaddress
import json
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from shardfeed.protocol.errors import UsageError

POINTER_NAME = ".shardfeed-socket"
DEFAULT_STATE_DIR = ".shardfeed"
SOCKET_NAME = "daemon.sock"
MAX_SOCKET_PATH = 103  # macOS; Linux allows 107
_HOST = re.compile(r"[\w.*:-]+", re.ASCII)

# A daemon that a client starts prints any message for that client, and then one of these lines.
READY = "ready"
LOCKED = "locked"
"""Another process on this host holds the root's lock, so a daemon is there or may be soon."""
BAD_CONFIGURATION = "bad configuration"
FAILED = "failed"


def pointer_text(root: Path, socket: Path, group: str) -> bytes:
    """Return the content of the pointer file.

    A socket below the root is named relative to it, so that the pointer also works where a container
    mounts the root elsewhere.
    """
    shown = socket.relative_to(root) if socket.is_relative_to(root) else socket
    return json.dumps({"socket": str(shown), "group": group}).encode() + b"\n"


def follow_pointer(root: Path) -> tuple[Path, str | None]:
    """Return the socket's path and group. If the pointer cannot be read, return the default path."""
    try:
        pointer = json.loads((root / POINTER_NAME).read_bytes())
        return root / pointer["socket"], str(pointer["group"])
    except (OSError, ValueError, TypeError, KeyError):
        return root / DEFAULT_STATE_DIR / SOCKET_NAME, None


@contextmanager
def short_path(socket: Path) -> Iterator[str]:
    """Yield a path to `socket` that fits in a socket address, through a temporary link if need be."""
    if len(os.fsencode(socket)) <= MAX_SOCKET_PATH:
        yield str(socket)
        return
    # $TMPDIR is not used, because its path may be just as long.
    with tempfile.TemporaryDirectory(prefix="shardfeed-", dir="/tmp") as folder:
        link = Path(folder, "to")
        link.symlink_to(socket.parent)
        yield str(link / socket.name)


class Address(NamedTuple):
    host: str
    port: int

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"


def parse_tcp(text: str) -> Address | None:
    """Return the address in `text`, or None unless it is exactly tcp://HOST:PORT."""
    try:
        parts = urlsplit(text)
        host, port = parts.hostname, parts.port
    except ValueError:
        return None
    if text != f"tcp://{parts.netloc}" or "@" in text or not (host and port):
        return None
    return Address(host, port) if _HOST.fullmatch(host) else None


def read_public_key(path: str | os.PathLike[str]) -> bytes:
    return _read(path)[0]


def read_key_pair(path: str | os.PathLike[str]) -> tuple[bytes, bytes]:
    """Return the public and the secret key from a file in ZeroMQ's certificate format."""
    public, secret = _read(path)
    if secret is None:
        raise UsageError(
            f"{path} holds no secret key. Give the .key_secret file that `shardfeed keygen` wrote."
        )
    return public, secret


def _read(path: str | os.PathLike[str]) -> tuple[bytes, bytes | None]:
    # zmq.auth brings in asyncio, which a trainer without keys should not wait for.
    from zmq.auth import load_certificate
    from zmq.utils import z85

    try:
        keys = load_certificate(os.path.expanduser(path))
        if any(len(z85.decode(key)) != 32 for key in keys if key is not None):
            raise ValueError
    except OSError as error:
        cause = f"cannot be read ({error.strerror or 'no such file'})"
    except Exception:  # the parsers raise ValueError, KeyError or struct.error
        cause = "is not a CURVE key file"
    else:
        return keys
    raise UsageError(f"{path} {cause}. Use a file that `shardfeed keygen` wrote.")
