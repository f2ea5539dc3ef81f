"""Every failure that a trainer can see. Each class has a `code` that names it on the wire."""

from shardfeed.protocol.text import printable


class ShardfeedError(Exception):
    """The base of all shardfeed errors. The message says what happened and what to do."""

    code = "internal"

    def __str__(self) -> str:
        """Escape control characters, since messages quote users' names and end up in terminals."""
        return printable(super().__str__())


class UsageError(ShardfeedError, ValueError):
    """An argument is wrong, or past a limit."""

    code = "usage"


class StateError(ShardfeedError, ValueError):
    """A stream state is damaged, too new, or from a stream with other settings."""

    code = "state"


class StreamExhaustedError(ShardfeedError):
    """A stream that had ended was iterated again."""

    code = "exhausted"


class UnreachableError(ShardfeedError, ConnectionError):
    """No daemon answered within the timeout."""

    code = "unreachable"


class NotReadyError(ShardfeedError, TimeoutError):
    """The data is landing or being built. Clients ask again until their timeout has passed.

    `progress` is a count that changes while the daemon gets on with the work. The timeout then starts over.
    `share` is how much of the work is done, from 0 to 1, or 0 if nobody can tell.
    """

    code = "not_ready"

    def __init__(self, *arguments: object, progress: int | None = None, share: float = 0.0) -> None:
        super().__init__(*arguments)
        self.progress, self.share = progress, share


class AccessError(ShardfeedError, PermissionError):
    """The socket's permissions or the CURVE keys keep this client out."""

    code = "access"


class UnknownNameError(ShardfeedError):
    """The daemon has no set or output of that name."""

    code = "unknown_name"


class RejectedInputError(ShardfeedError):
    """The files behind the request were rejected, and there is no last good build."""

    code = "rejected_input"


class SnapshotGoneError(ShardfeedError):
    """The daemon does not hold the snapshot or version that was asked for."""

    code = "snapshot_gone"


class ShardChangedError(ShardfeedError):
    """A shard went missing or changed while a round was reading it."""

    code = "shard_changed"


class ProtocolError(ShardfeedError):
    """The peer sent something that the protocol does not allow."""

    code = "protocol"


class VersionMismatchError(ProtocolError):
    """The peer speaks another version of the protocol, or does not know a setting or a question."""

    code = "version"


_KINDS: list[type[ShardfeedError]] = [*ShardfeedError.__subclasses__(), VersionMismatchError]
_BY_CODE = {kind.code: kind for kind in _KINDS}


def error_from_code(code: str, message: str) -> ShardfeedError:
    """Return the error that a peer described. An unknown code gives the base class."""
    return _BY_CODE.get(code, ShardfeedError)(message)
