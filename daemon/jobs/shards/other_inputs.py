"""The inputs of other jobs that lie in the shards folder, as they do when that is the root. No I/O."""

from dataclasses import dataclass
from pathlib import Path

from shardfeed.daemon.config.schema import Config
from shardfeed.daemon.jobs.calibration.names import is_set_file
from shardfeed.daemon.jobs.shards.formats.raw import SHARD_SUFFIXES


@dataclass(frozen=True)
class OtherInputs:
    """Each path is named from the shards folder, and is None if it lies outside."""

    sets: str | None = None
    tokenizer: str | None = None

    @classmethod
    def within(cls, folder: Path, config: Config) -> "OtherInputs":
        source = config.bpe.source
        return cls(
            _below(folder, config.resolve(config.calibration.dir)),
            _below(folder, config.resolve(source)) if source else None,
        )

    def has(self, name: str) -> bool:
        """Whether it is a file of a set, or lies with the tokenizer."""
        return self._is_of_a_set(name) or self._is_with_tokenizer(name)

    def rules_out(self, name: str) -> bool:
        """Whether it cannot be a shard. Some users keep shards in their tokenizer's folder."""
        return self._is_of_a_set(name) or (
            self._is_with_tokenizer(name) and not name.lower().endswith(SHARD_SUFFIXES)
        )

    def _is_of_a_set(self, name: str) -> bool:
        if self.sets is None:
            return False
        folder, _, file = name.rpartition("/")
        return (folder or ".") == self.sets and is_set_file(file)

    def _is_with_tokenizer(self, name: str) -> bool:
        return self.tokenizer is not None and f"{name}/".startswith(f"{self.tokenizer}/")


def _below(folder: Path, path: Path) -> str | None:
    return path.relative_to(folder).as_posix() if path.is_relative_to(folder) else None
