"""`init --tokenizer`: saving a tokenizer in the root."""

import os
import tempfile
from pathlib import Path

from shardfeed.daemon.config.schema import HUB_PREFIX
from shardfeed.daemon.jobs.tokenizer.loader import load_for_command
from shardfeed.daemon.jobs.tokenizer.source import download, read_files
from shardfeed.daemon.problems import ConfigError, InputError
from shardfeed.daemon.watching.gates import GateFinder, audience_past
from shardfeed.protocol.files import EVERYONE, Audience, written_whole


def save_tokenizer(source: str, folder: Path) -> None:
    """Copy the tokenizer's files into `folder`, all or none. Another tokenizer there is never replaced."""
    is_on_hub = source.startswith(HUB_PREFIX)
    location = (
        download(source, source.removeprefix(HUB_PREFIX))
        if is_on_hub
        else Path(source).expanduser()
    )
    if not (files := read_files(location) if location.exists() else {}):
        remedy = f"Give a tokenizer's folder or its tokenizer.json, or {HUB_PREFIX}NAME for one on the hub"
        raise InputError(source, "there is no tokenizer here", remedy)
    if folder.exists() and any(folder.iterdir()):
        if read_files(folder) == files:
            return
        remedy = "Leave out --tokenizer to use that one, or move it away"
        raise ConfigError(folder, "it holds other files, which are never overwritten", remedy)
    load_for_command(source, files, only_bpe=False)
    audience = EVERYONE if is_on_hub else _audience(location, list(files), folder)
    with tempfile.TemporaryDirectory(prefix=".shardfeed-", dir=folder.parent) as scratch:
        (draft := Path(scratch, folder.name)).mkdir()
        for name, data in files.items():
            with written_whole(draft / name, durable=True, audience=audience) as file:
                file.write(data)
        os.replace(draft, folder)


def _audience(location: Path, names: list[str], copy: Path) -> Audience:
    finder = GateFinder()
    for path in [location] if location.is_file() else map(location.joinpath, names):
        finder.add(os.path.abspath(path), path.stat(), path.is_symlink())
    return audience_past(finder.gates, [os.path.realpath(copy)])
