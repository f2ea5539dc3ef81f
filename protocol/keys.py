"""CURVE key files, in ZeroMQ's certificate format."""

import os

from shardfeed.protocol.errors import UsageError


def read_public_key(path: str | os.PathLike[str]) -> bytes:
    return _read(path)[0]


def read_key_pair(path: str | os.PathLike[str]) -> tuple[bytes, bytes]:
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
