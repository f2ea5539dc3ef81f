"""What the configuration says about text. The text job and `shardfeed tokenize` both go by this."""

from collections.abc import Iterable
from pathlib import Path

from shardfeed.daemon.config.schema import CONFIG_NAME, Config
from shardfeed.daemon.jobs.text.documents import TextSettings
from shardfeed.daemon.jobs.text.names import is_text_file, shard_of, text_of
from shardfeed.daemon.problems import Problem, error
from shardfeed.protocol.streams.tokens.names import may_match


def text_folder(config: Config) -> Path | None:
    return config.resolve(config.text.dir) if config.text.dir else None


def text_settings(config: Config) -> TextSettings:
    return TextSettings(config.text.column, config.shards.separator, config.shards.dtype)


def wanted_texts(config: Config, texts: Iterable[str]) -> list[str]:
    """Return the texts whose shards `shards.exclude` does not name, in the order of their names."""
    exclude = tuple(config.shards.exclude)
    return sorted(name for name in texts if not (exclude and may_match(shard_of(name), exclude)))


def shards_named_for_texts(config: Config, files: Iterable[str]) -> list[str]:
    """Return those files of the shards folder that may have been made from text, and are not excluded."""
    texts = {text for file in files if (text := text_of(file)) and file == shard_of(text)}
    return list(map(shard_of, wanted_texts(config, filter(is_text_file, texts))))


def separator_error(config: Config) -> Problem | None:
    if config.shards.is_set("separator"):
        return None
    return error(
        config.file,
        f"it is not set, and the text in {config.text.dir} needs it to end each document",
        f"Set it to the tokenizer's eos id. For a root with no {CONFIG_NAME}, `shardfeed init` does "
        "that. If that text is not meant for training, set text.dir = false",
        "shards.separator",
    )
