"""The listening sockets. The supervisor owns them, so they stay open while feeders come and go."""

import grp
import os
import socket
import stat
from contextlib import ExitStack, suppress
from pathlib import Path

from shardfeed.daemon.config.schema import Config, parse_bind
from shardfeed.daemon.feeder.control import Listener
from shardfeed.daemon.problems import ConfigError, ProblemError
from shardfeed.daemon.store.folder import share_with_socket
from shardfeed.protocol.endpoint import POINTER_NAME, Address, pointer_text, short_path
from shardfeed.protocol.files import written_whole

_BACKLOG = 4096


class Listeners:
    def __init__(self) -> None:
        self._tcp: dict[Address, socket.socket] = {}
        self._local: LocalSocket | None = None
        self.open: tuple[Listener, ...] = ()
        self.generation = 0
        """A counter that grows when a socket is replaced, even by one with the same descriptor."""

    def apply(self, config: Config) -> None:
        """Listen where `config` says. If that fails, nothing has changed."""
        server = config.server
        with ExitStack() as undo:
            tcp = {}
            for address in dict.fromkeys(map(parse_bind, server.bind)):
                tcp[address] = self._tcp.get(address) or undo.enter_context(
                    _listen(config, address)
                )
            local = self._local
            if local is None or local.path != config.socket or not local.is_in_place():
                local = LocalSocket(config)
                undo.callback(local.close)
            local.group = _set_permissions(config, local.path)
            share_with_socket(config.state_dir, local.path.stat())
            undo.pop_all()
        for address in self._tcp.keys() - tcp.keys():
            self._tcp[address].close()
        if self._local and self._local is not local:
            self._local.close()
        if (tcp, local) != (self._tcp, self._local):
            self.generation += 1
        self._tcp, self._local = tcp, local
        keyed = server.secret_key is not None
        self.open = (Listener(local.listener.fileno(), "ipc", curve=False),)
        self.open += tuple(Listener(one.fileno(), "tcp", curve=keyed) for one in tcp.values())

    @property
    def local(self) -> "LocalSocket":
        assert self._local is not None
        return self._local

    def close(self) -> None:
        for listener in self._tcp.values():
            listener.close()
        if self._local:
            self._local.close()


def _listen(config: Config, address: Address) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except OSError as failure:
        raise ConfigError(
            config.file,
            f"cannot listen on {address.host}:{address.port} ({failure.strerror})",
            "Choose a free port and an address of this host",
            "server.bind",
        ) from None
    listener.setblocking(False)  # all feeders wake for a connection, and one gets it
    return listener


class LocalSocket:
    """The Unix socket through which clients on this host connect."""

    def __init__(self, config: Config) -> None:
        self.path = path = config.socket
        _require_free(config)
        self.listener = socket.socket(socket.AF_UNIX)
        # The socket is bound under another name first, so no client finds it without its permissions.
        fresh = path.with_name(f".{path.name}.new")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            fresh.unlink(missing_ok=True)
            with short_path(fresh) as address:
                self.listener.bind(address)
            self.group = _set_permissions(config, fresh)
            self.listener.listen(_BACKLOG)
            self.listener.setblocking(False)
            self._status = fresh.stat()
            fresh.replace(path)
        except (OSError, ProblemError) as failure:
            self.listener.close()
            with suppress(OSError):
                fresh.unlink()
            if isinstance(failure, ProblemError):
                raise
            cause = f"cannot listen at {path} ({failure.strerror or failure})"
            remedy = "Choose a short name in a folder that the daemon may write to"
            raise ConfigError(config.file, cause, remedy, "server.socket") from None

    def write_pointer(self, root: Path) -> None:
        """Write the file in the root that tells clients where the socket is, unless it is up to date."""
        pointer, text = root / POINTER_NAME, pointer_text(root, self.path, self.group)
        with suppress(OSError):
            if pointer.read_bytes() == text:
                return
        # Without a pointer, as in a root that is read-only, clients can still be given the socket.
        with suppress(OSError), written_whole(pointer, durable=False) as file:
            os.fchmod(file.fileno(), 0o644)
            file.write(text)

    def is_in_place(self) -> bool:
        """Return whether the file at the path is still this socket."""
        try:
            return os.path.samestat(self._status, self.path.stat())
        except OSError:
            return False

    def close(self) -> None:
        if self.is_in_place():
            with suppress(OSError):
                self.path.unlink()
        self.listener.close()


def _require_free(config: Config) -> None:
    """Raise if the socket's path holds another kind of file, or a socket that is in use."""
    path = config.socket
    if not os.path.lexists(path):
        return
    remedy = "Choose another path"
    if not stat.S_ISSOCK(path.lstat().st_mode):
        raise ConfigError(
            config.file, f"{path} exists and is not a socket", remedy, "server.socket"
        )
    with socket.socket(socket.AF_UNIX) as probe, short_path(path) as address:
        probe.settimeout(1)
        # The lock makes a socket in the state folder ours, even if a dying feeder still listens on it.
        if path.parent != config.state_dir and probe.connect_ex(address) == 0:
            raise ConfigError(
                config.file, f"another process listens at {path}", remedy, "server.socket"
            )


def _set_permissions(config: Config, path: Path) -> str:
    """Give the socket its configured group and mode, and return the group's name."""
    group = config.server.socket_group
    try:
        if group:
            os.chown(path, -1, int(group) if group.isdecimal() else grp.getgrnam(group).gr_gid)
    except (KeyError, OSError, OverflowError):
        cause = f"there is no group {group!r}, or the daemon's user is not in it"
        remedy = "Create the group, and add that user to it"
        raise ConfigError(config.file, cause, remedy, "server.socket_group") from None
    path.chmod(int(config.server.socket_mode, 8))
    try:
        return grp.getgrgid(path.stat().st_gid).gr_name
    except KeyError:
        return str(path.stat().st_gid)
