"""`shardfeed keygen`, which makes a pair of CURVE keys."""

import os
from pathlib import Path

from zmq.auth import create_certificates

from shardfeed.daemon.problems import ConfigError


def make_keys(name: Path) -> tuple[Path, Path]:
    """Write a new pair of keys, and return the paths of the public one and the secret one."""
    if name.is_dir():
        name /= "shardfeed"
    public, secret = Path(f"{name}.key"), Path(f"{name}.key_secret")
    for path in (public, secret):
        if os.path.lexists(path):
            raise ConfigError(
                path, "it exists, and a key is never overwritten", "Choose another name"
            )
    name.parent.mkdir(parents=True, exist_ok=True)
    umask = os.umask(0o077)
    try:
        create_certificates(name.parent, name.name)
    finally:
        os.umask(umask)
    public.chmod(0o666 & ~umask)
    return public, secret
