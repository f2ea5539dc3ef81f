"""Reading all that configures a daemon. It touches the root, so a reload does it off the loop."""

from pathlib import Path
from typing import NamedTuple

from shardfeed.daemon.build.outputs import check_outputs
from shardfeed.daemon.config.load import load_config
from shardfeed.daemon.config.schema import CONFIG_NAME, Config
from shardfeed.daemon.feeder.control import Keys
from shardfeed.daemon.jobs.registry import JOBS
from shardfeed.daemon.problems import ConfigError
from shardfeed.protocol.endpoint import read_key_pair, read_public_key
from shardfeed.protocol.errors import UsageError
from shardfeed.protocol.files import Stamp, stamp_at


class ConfigAndKeys(NamedTuple):
    config: Config
    keys: Keys | None
    stamp: Stamp | None
    """Of shardfeed.toml, just before it was read."""


def read_config(root: Path) -> Config:
    config = load_config(root)
    check_outputs(config, JOBS)
    return config


def read_config_and_keys(root: Path) -> ConfigAndKeys:
    stamp = stamp_at(root.expanduser() / CONFIG_NAME)
    config = read_config(root)
    return ConfigAndKeys(config, _read_keys(config), stamp)


def _read_keys(config: Config) -> Keys | None:
    server = config.server
    if server.secret_key is None or server.allowed_keys is None:
        return None
    folder = config.resolve(server.allowed_keys)
    if not folder.is_dir():
        remedy = "Create it, and copy each client's .key file into it"
        raise ConfigError(config.file, f"{folder} is not a folder", remedy, "server.allowed_keys")
    try:
        allowed = frozenset(read_public_key(file) for file in folder.glob("[!.]*.key"))
        return Keys(*read_key_pair(config.resolve(server.secret_key)), allowed)
    except UsageError as failure:
        cause, _, remedy = str(failure).rstrip(".").rpartition(". ")
        raise ConfigError(config.file, cause, remedy, "server") from None
