"""Copying an output from a daemon."""

import functools
import hashlib
import secrets
from collections.abc import Callable
from pathlib import Path

from shardfeed.clients.transport.channel import Channel
from shardfeed.protocol.errors import ProtocolError, ShardfeedError, UsageError
from shardfeed.protocol.files import EVERYONE, audience_of, written_whole
from shardfeed.protocol.records import count, required


def fetch(
    channel: Channel,
    name: str,
    path: Path,
    version: str | None,
    progress: Callable[[int, int], None] | None,
) -> str:
    """Copy the output `name` to `path` in chunks, check its digest, and return its version.

    Each request after the first names that version, so a rebuild during the copy cannot mix two versions.
    """
    digest, offset, size = hashlib.sha256(), 0, 1
    # Several ranks may fetch to one path at once.
    temporary = path.parent / f".{path.name}.{secrets.token_hex(4)}.tmp"
    try:
        # If the user has made an earlier copy private, the new copy is private too.
        audience = audience_of(path.stat()) if path.exists() else EVERYONE
        with written_whole(path, durable=True, temporary=temporary, audience=audience) as file:
            while offset < size:
                channel.guard.raise_if_closing()
                request = {"name": name, "version": version, "offset": offset}
                reply, arrays = channel.retry(
                    functools.partial(channel.request, "fetch", request, "chunk")
                )
                version, size = required(reply, "version", str), count(reply, "size")
                if not (data := arrays["data"].data if "data" in arrays else b""):
                    raise ProtocolError(f"The daemon's {name} ends at byte {offset:,} of {size:,}.")
                digest.update(data)
                offset += file.write(data)
                if progress:
                    progress(offset, size)
            if digest.hexdigest() != required(reply, "sha256", str):
                raise ProtocolError(
                    f"The copy of {name} does not match its digest. Fetch it again."
                )
    except ShardfeedError:
        raise
    except OSError as failure:
        raise UsageError(f"Cannot write {path}: {failure.strerror}. Choose another path.") from None
    return str(version)
