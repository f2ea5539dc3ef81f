"""Where a client connects: a data root, a socket's path, or a TCP address."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from shardfeed.protocol.checks import require_text
from shardfeed.protocol.endpoint import (
    follow_pointer,
    parse_tcp,
    read_key_pair,
    read_public_key,
    short_path,
)
from shardfeed.protocol.errors import AccessError, UsageError

PathLike = str | os.PathLike[str]
TargetLike = PathLike | Sequence[PathLike] | None
"""What `Client` takes as its `target`: one endpoint, a list of replicas, or None for the default."""


@dataclass(frozen=True)
class CurveKeys:
    server: bytes
    public: bytes
    secret: bytes

    def __repr__(self) -> str:
        return f"CurveKeys(public={self.public!r})"

    @classmethod
    def find(cls, server_key: PathLike | None, secret_key: PathLike | None) -> "CurveKeys | None":
        """Read the key files that the arguments or the environment name. Return None if neither does."""
        server_key = server_key or os.environ.get("SHARDFEED_SERVER_KEY")
        secret_key = secret_key or os.environ.get("SHARDFEED_SECRET_KEY")
        if server_key and secret_key:
            return cls(read_public_key(server_key), *read_key_pair(secret_key))
        if server_key or secret_key:
            raise UsageError(
                "CURVE needs both the daemon's public key (server_key, or SHARDFEED_SERVER_KEY) "
                "and this client's own (secret_key, or SHARDFEED_SECRET_KEY)."
            )
        return None


@dataclass(frozen=True)
class Endpoint:
    name: str
    path: Path | None
    """The path of the root or of the socket, or None for a TCP endpoint."""

    def __str__(self) -> str:
        return self.name

    @property
    def is_root(self) -> bool:
        return "://" not in self.name

    def address(self, cleanup: ExitStack) -> str:
        """Return the ZeroMQ address, which stays valid until `cleanup` runs.

        For a root, the socket is looked up afresh at each call.
        """
        if self.path is None:
            return self.name
        socket, group = follow_pointer(self.path) if self.is_root else (self.path, None)
        if _is_denied(socket):
            raise AccessError(
                f"This user may not open the daemon's socket {socket}. Join the group "
                f"{group or _group_of(socket)} and log in again, and check that the "
                "folders above it can be entered; or change server.socket_group."
            )
        return f"ipc://{cleanup.enter_context(short_path(socket))}"

    @property
    def remedy(self) -> str:
        """The advice to give when no daemon answers at this endpoint."""
        if self.path is None:
            return "Check that the daemon runs there, and that its server.bind has this port."
        if not self.is_root:
            return "Start it with `shardfeed serve ROOT`, or give the root and autostart=True."
        if not self.path.is_dir():
            return "There is no such folder. Give the data root, or tcp://HOST:PORT."
        return f"Start it with `shardfeed serve {self}`, or pass autostart=True to Client."


@dataclass(frozen=True)
class Route:
    """Where a client may connect, with which keys, and how long it waits."""

    endpoints: list[Endpoint]
    keys: CurveKeys | None
    timeout: float
    spread: bool = False
    """Whether a stream reads from the replica that its rank chooses."""
    autostart: bool = False
    """Whether a daemon is started on a root where none answers."""


def checked_path(argument: str, path: object) -> str:
    """Return `path` as a string that the file system accepts. Errors call it `argument`."""
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"{argument} must be a path, not {path!r:.100}.")
    text = os.fsdecode(path)
    require_text(argument, text)
    try:
        os.fsencode(text)
    except UnicodeEncodeError as failure:
        raise UsageError(
            f"{argument} is {text!r:.100}, which is not a path in this locale's encoding, "
            f"{failure.encoding}. Set PYTHONUTF8=1, or choose another path."
        ) from None
    return text


def parse_target(target: TargetLike) -> list[Endpoint]:
    """Return the endpoints that `target` names. The default is $SHARDFEED_ENDPOINT, or else `data`."""
    if target is None:
        text = os.environ.get("SHARDFEED_ENDPOINT") or "data"
        target = [part.strip() for part in text.split(",")] if "://" in text else text
    targets = [target] if isinstance(target, str | os.PathLike) else target
    if not isinstance(targets, Sequence) or not targets:
        raise UsageError(f"Give a root, an endpoint, or a list of them, not {target!r:.100}.")
    return [_parse(one) for one in targets]


def _parse(target: object) -> Endpoint:
    if not isinstance(target, str | os.PathLike):
        raise UsageError(f"{target!r:.100} is neither a root nor an endpoint.")
    name = checked_path("target", target)
    if "://" not in name or name.startswith("ipc://"):
        return Endpoint(name, Path(os.path.expanduser(name.removeprefix("ipc://"))).absolute())
    endpoint = name.removesuffix("/")
    if parse_tcp(endpoint) is None or "*" in endpoint:
        raise UsageError(f"{name!r:.100} is not an endpoint. Write it as tcp://HOST:PORT.")
    return Endpoint(endpoint, None)


def _is_denied(socket: Path) -> bool:
    try:
        socket.stat()
    except OSError as failure:
        return isinstance(failure, PermissionError)
    # A daemon that is stopping may have removed the socket since the `stat`.
    return not os.access(socket, os.W_OK, effective_ids=True) and os.path.exists(socket)


def _group_of(socket: Path) -> str:
    """Return the group of the socket, or of the nearest folder above it that this user can see."""
    for path in (socket, *socket.parents):
        try:
            return path.group()
        except KeyError:
            return str(path.stat().st_gid)
        except OSError:
            continue
    return "of the daemon"
