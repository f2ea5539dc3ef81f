"""Which of a job's trainers this is. Settings are the same on every rank, and this is not."""

from dataclasses import dataclass

from shardfeed.protocol.checks import whole_number
from shardfeed.protocol.errors import UsageError
from shardfeed.protocol.streams.settings import Settings

MAX_WORLD_SIZE = 1 << 16


@dataclass(frozen=True)
class World:
    """A trainer's rank, and the number of ranks. Each step has one batch for each rank."""

    rank: int = 0
    size: int = 1

    @classmethod
    def checked(cls, rank: object, world_size: object, settings: Settings) -> "World":
        size = whole_number("world_size", world_size, 1, MAX_WORLD_SIZE)
        own = whole_number("rank", rank, 0, 1 << 62)
        if own >= size:
            raise UsageError(
                f"rank {own} is outside a world_size of {size}: ranks go from 0 to {size - 1}."
            )
        settings.check_world_size(size)
        return cls(own, size)
