"""The file's `strings`: the bytes of tokens and of words, which share them where they can."""

from collections.abc import Iterable

from shardfeed.daemon.jobs.encoder.layout import TOKEN_OFFSET, CannotHoldError


class Strings:
    def __init__(self) -> None:
        self.data = bytearray()
        self._offsets: dict[bytes, int] = {}

    def add_series(self, strings: Iterable[bytes]) -> list[int]:
        """One after another. Returns where each begins, and where the last ends."""
        return [*map(self._append, strings), len(self.data)]

    def offset_of(self, string: bytes) -> int:
        """It is added if it is not there."""
        return self._offsets[string] if string in self._offsets else self._append(string)

    def _append(self, string: bytes) -> int:
        offset = self._offsets[string] = len(self.data)
        self.data += string
        if len(self.data) > TOKEN_OFFSET:
            raise CannotHoldError("its vocabulary, which passes 1 GiB")
        return offset
