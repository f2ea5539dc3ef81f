"""Telling whether one shard is another that has grown, by reading the larger one's file.

A shard that has both grown and been renamed is known only by its beginning. So that not every new
file is tried against every shard that has gone, the daemon remembers the digest of each shard's
**prefix**. That only saves time: without it the answers are the same.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from shardfeed.protocol.errors import NotReadyError, ShardChangedError
from shardfeed.protocol.streams.interface import Host
from shardfeed.protocol.streams.tokens.objections import names_read
from shardfeed.protocol.streams.tokens.settings import TokenSettings
from shardfeed.protocol.streams.tokens.shard import Shard, folder_at, prefix_bytes


class FileGrowth:
    """Answers for one stream. A file that the stream does not read may go or change at any time."""

    def __init__(self, settings: TokenSettings, host: Host) -> None:
        self._settings, self._host, self._folder = settings, host, folder_at(host.shards_dir)

    def has_grown(self, before: Shard, now: Shard) -> bool:
        if now.tokens <= before.tokens or (now.dtype, now.start) != (before.dtype, before.start):
            return False
        return self._digests(now, [before.nbytes]) == [before.digest]

    def candidates(self, gone: Sequence[Shard], new: Sequence[Shard]) -> Iterator[list[int]]:
        prefixes = self._host.look_up([shard.digest for shard in gone])
        by_length: defaultdict[int, dict[str, list[int]]] = defaultdict(dict)
        for index, shard in enumerate(gone):
            if prefix := prefixes.get(shard.digest):
                by_length[prefix_bytes(shard.nbytes)].setdefault(prefix, []).append(index)
            else:
                by_length[shard.nbytes].setdefault(shard.digest, []).append(index)
        for shard in new:
            lengths = [length for length in by_length if length < shard.nbytes]
            digests = zip(lengths, self._digests(shard, lengths), strict=False)
            yield sorted(at for length, one in digests for at in by_length[length].get(one, ()))

    def _digests(self, shard: Shard, lengths: list[int]) -> list[str]:
        """The digests that the shard would have if it were cut to these lengths, in bytes."""
        try:
            return self._folder.digests(shard, lengths) if lengths else []
        except (ShardChangedError, NotReadyError):
            if names_read(self._settings, [shard.name]):
                raise
            return []
