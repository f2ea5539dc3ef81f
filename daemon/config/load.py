"""Reading shardfeed.toml, with errors that name the key and the nearest valid one."""

import difflib
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from shardfeed.daemon.config.schema import CONFIG_NAME, Config, Sections, parse_bind
from shardfeed.daemon.file_io import open_text
from shardfeed.daemon.problems import ConfigError

MAX_CONFIG_BYTES = 16 << 20


def load_config(root: Path) -> Config:
    """Return the configuration of a data root. Raise ConfigError for the first thing that is wrong."""
    root = root.expanduser().absolute()
    if not root.is_dir():
        raise ConfigError(root, "this is not a folder", "Give the data root, or create it")
    file = root / CONFIG_NAME
    table = _parse(file)
    if "root" in table:
        raise _unknown_key(file, ("root",))
    if isinstance(server := table.get("server"), dict) and "curve_on_loopback" in server:
        cause = "this key is gone, since keys now apply to every TCP endpoint, loopback too"
        raise ConfigError(file, cause, "Delete the line", "server.curve_on_loopback")
    try:
        config = Config.model_validate(
            {**table, "root": root.resolve() if ".." in root.parts else root}
        )
    except ValidationError as failure:
        raise _explain(file, failure.errors()[0]) from None
    _check_access(config)
    if config.root.is_relative_to(config.state_dir):
        raise ConfigError(
            file, "it holds the root", "Give it a folder of its own", "server.state_dir"
        )
    if config.shards.dtype == "uint16" and config.shards.separator > 0xFFFF:
        raise ConfigError(
            file,
            f'{config.shards.separator} does not fit shards.dtype = "uint16"',
            'Set shards.dtype = "uint32"',
            "shards.separator",
        )
    return config


def _read(file: Path) -> str:
    """Return the file's text. A missing file counts as empty, but a broken link is an error."""
    try:
        if file.stat().st_size > MAX_CONFIG_BYTES:
            cause = f"it passes the limit of {MAX_CONFIG_BYTES >> 20} MiB"
            raise ConfigError(file, cause, "Use globs")
        with open(file, "rb") as stream:
            return open_text(stream, errors="strict").read()
    except OSError as failure:
        if isinstance(failure, FileNotFoundError) and not file.is_symlink():
            return ""
        raise ConfigError(file, str(failure.strerror), "Make it a file that can be read") from None
    except UnicodeDecodeError as failure:
        line = failure.object.count(b"\n", 0, failure.start) + 1
        raise ConfigError(file, "this is not UTF-8", "Save it as UTF-8", f"line {line}") from None


def _parse(file: Path) -> dict[str, Any]:
    text = _read(file)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as failure:
        cause, _, place = str(failure).removesuffix(")").partition(" (at ")
        if not place.startswith("line"):
            place = f"line {len(text.rstrip().splitlines())}"
        raise ConfigError(file, f"this is not valid TOML ({cause})", "Correct it", place) from None


def _explain(file: Path, detail: Mapping[str, Any]) -> ConfigError:
    """Turn one of pydantic's errors into a message for users."""
    path = tuple(part for part in detail["loc"] if isinstance(part, str))
    if detail["type"] == "extra_forbidden":
        return _unknown_key(file, path)
    value, key = detail["input"], ".".join(path)
    if detail["type"] == "model_type":
        return ConfigError(file, "this must be a section", f"Write [{key}] on its own line", key)
    reason = detail["msg"].removeprefix("Value error, ").replace("Input should", "it must")
    remedy = "Correct it, or remove the key to take its default"
    if detail["type"] == "literal_error":
        choices = re.findall(r"'(\w+)'", detail["msg"])
        remedy = f'The nearest valid value is "{_nearest(str(value), choices)}"'
    return ConfigError(file, f"the value is {value!r:.200}, but {reason}", remedy, key)


def _unknown_key(file: Path, path: tuple[str, ...]) -> ConfigError:
    sections: dict[str, Any] = {name: f.annotation for name, f in Sections.model_fields.items()}
    keys = [f"{name}.{key}" for name, section in sections.items() for key in section.model_fields]
    # The right key under the wrong section is nearer than any other spelling.
    misplaced = [key for key in keys if key.endswith(f".{path[-1]}")]
    candidates = misplaced or (keys if len(path) > 1 else [*sections, *keys])
    nearest = _nearest(".".join(path), candidates)
    return ConfigError(file, "there is no such key", f"The nearest is {nearest}", ".".join(path))


def _nearest(word: str, choices: list[str]) -> str:
    return difflib.get_close_matches(word[:200].lower(), choices, n=1, cutoff=0)[0]


def _check_access(config: Config) -> None:
    """Refuse a configuration that has half of CURVE's keys, or that exposes the data by accident."""
    server = config.server
    if (server.secret_key is None) != (server.allowed_keys is None):
        raise ConfigError(
            config.file,
            "CURVE needs both server.secret_key and server.allowed_keys",
            "Set both; `shardfeed keygen` makes the keys",
            "server",
        )
    for bind in server.bind:
        if not (parse_bind(bind).is_loopback or server.secret_key or server.insecure):
            raise ConfigError(
                config.file,
                f"{bind} would let anyone on the network read your data",
                "Set server.secret_key and server.allowed_keys for CURVE (see `shardfeed keygen`), "
                "or server.insecure = true",
                "server.bind",
            )
