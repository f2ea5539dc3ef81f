"""Making one text file's shard, which runs in a builder or in `shardfeed tokenize`."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from shardfeed.daemon.file_io import digest_of_file, unchanged
from shardfeed.daemon.jobs.text.documents import DocumentReader, TextSettings
from shardfeed.daemon.jobs.text.names import files_of
from shardfeed.daemon.jobs.text.receipt import Receipt, read_receipt, receipt_path
from shardfeed.daemon.jobs.text.shard_files import (
    Draft,
    ShardPaths,
    put_in_place,
    remove_draft,
    write_draft,
)
from shardfeed.daemon.jobs.tokenizer.encoding import Encode
from shardfeed.daemon.jobs.tokenizer.root_tokenizer import (
    Identity,
    TokenizerRequest,
    tokenizer_with,
)
from shardfeed.daemon.problems import InputError
from shardfeed.daemon.watching.gates import Gate, GateFinder, audience_past
from shardfeed.daemon.workers.heartbeat import Progress
from shardfeed.protocol.files import Audience, Stamp, close_to, stamp_at

_LOCK_POLL_SECONDS = 0.1


class Recipe(NamedTuple):
    """What all of a root's text files are tokenized with."""

    text_folder: Path
    shards_folder: Path
    settings: TextSettings
    tokenizer: TokenizerRequest
    identity: Identity
    tokenizer_gates: frozenset[Gate]


@dataclass(frozen=True)
class Tokenized:
    """The catalog's record of a text file."""

    documents: int
    skipped: int
    tokens: int
    files: tuple[str, ...]
    """The shard and its companions, by their paths in the shards folder."""
    was_done: bool
    """Whether those were there already."""


def tokenize_file(
    progress: Progress, recipe: Recipe, name: str, stamp: Stamp, bytes_done: int, bytes_in_all: int
) -> Tokenized:
    """Make the file's shard, unless it is there and up to date. The file must still have this `stamp`."""
    progress.begin_reading(name, bytes_in_all, bytes_done)
    making = _Making(progress, recipe, name, stamp)
    receipt = making.current_receipt()
    if was_done := receipt is not None and tuple(receipt.text_stamp) == stamp:
        making.restrict_files()
    else:
        with making.locked():
            was_done = (receipt := making.current_receipt()) is not None
            receipt = making.keep(receipt) if receipt else making.make()
    assert receipt is not None
    files = tuple(file for file in files_of(name) if file.rpartition("/")[2] in receipt.files)
    return Tokenized(receipt.documents, receipt.skipped, receipt.tokens, files, was_done)


class _Making:
    def __init__(self, progress: Progress, recipe: Recipe, name: str, stamp: Stamp) -> None:
        self._progress, self._recipe, self._stamp = progress, recipe, stamp
        self._text = recipe.text_folder / name
        self._paths = ShardPaths(*(recipe.shards_folder / file for file in files_of(name)))
        self._text_digest = ""

    def current_receipt(self) -> Receipt | None:
        """Return the receipt, if the shard is there as it would be made now."""
        receipt, settings = read_receipt(self._paths.shard), self._recipe.settings
        if receipt is None or receipt.column != settings.column:
            return None
        if not receipt.agrees_with(self._recipe.identity, settings.separator):
            return None
        if (
            tuple(receipt.text_stamp) != self._stamp
            and receipt.text_digest != self._digest_of_text()
        ):
            return None
        made = {name: file.digest for name, file in receipt.files.items()}
        return receipt if self._digests_in_place(receipt) == made else None

    def keep(self, receipt: Receipt) -> Receipt:
        """Note the new stamp of a text that has not changed, so that it need not be read again."""
        self.restrict_files()
        receipt = replace(receipt, text_stamp=list(self._stamp))
        receipt.write(self._paths.shard, self._audience())
        return receipt

    def restrict_files(self) -> None:
        audience = self._audience()
        for path in (*self._paths, receipt_path(self._paths.shard)):
            close_to(path, audience)

    def make(self) -> Receipt:
        recipe, paths, started = self._recipe, self._paths, self._progress.report
        self._require_own_files()
        tokenizer = tokenizer_with(recipe.identity, self._progress, recipe.tokenizer)

        def write(encode: Encode) -> tuple[Draft, int]:
            self._progress.begin_reading(started.item, started.total, started.done)
            reader = DocumentReader(self._text, recipe.settings, encode, tokenizer.chat)
            batches = reader.read(self._advance)
            return write_draft(
                paths, batches, recipe.settings.dtype, self._audience()
            ), reader.skipped

        try:
            with unchanged({self._text: self._stamp}):
                draft, skipped = tokenizer.encoder.for_one_file(write)
                text_digest = self._digest_of_text()
            receipt = Receipt(
                list(self._stamp),
                text_digest,
                recipe.settings.column,
                recipe.settings.separator,
                recipe.identity.text,
                recipe.identity.chat if paths.mask.name in draft.files else None,
                draft.documents,
                skipped,
                draft.tokens,
                draft.files,
                replaced=self._require_own_files(),
            )
            # The old shard goes first, or a crash could leave it with the new one's receipt.
            paths.shard.unlink(missing_ok=True)
            receipt.write(paths.shard, self._audience())
            put_in_place(paths, draft)
        except OSError as failure:
            if failure.errno and not failure.filename:
                failure.filename = str(paths.shard)
            raise
        finally:
            remove_draft(paths)
        return receipt

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Wait until no other process is making this shard. The kernel frees a dead process's lock."""
        shard = self._paths.shard
        shard.parent.mkdir(parents=True, exist_ok=True)
        path = shard.with_name(f".{shard.name}.lock")
        while True:
            with open(path, "ab") as file:
                if _took_lock(file.fileno(), path):
                    try:
                        yield
                    finally:
                        path.unlink(missing_ok=True)
                    return
            self._progress.tick()
            time.sleep(_LOCK_POLL_SECONDS)

    def _require_own_files(self) -> list[str]:
        """Raise if a file of the shard's names is another program's. Return the digests of those there."""
        receipt = read_receipt(self._paths.shard)
        own = (
            {*(file.digest for file in receipt.files.values()), *receipt.replaced}
            if receipt
            else ()
        )
        present = self._digests_in_place(receipt)
        for name, digest in present.items():
            if digest not in own:
                raise InputError(
                    self._text,
                    f"its shard would replace {name}, which shardfeed did not make, or which has changed",
                    "Move that file out of the shards folder, or rename or remove the text",
                )
        return list(present.values())

    def _digests_in_place(self, receipt: Receipt | None) -> dict[str, str]:
        """Return the digest of each file that has one of the shard's names. With no receipt, each is ""."""
        digests = {}
        for path in filter(os.path.lexists, self._paths):
            stamp, made = stamp_at(path), receipt.files.get(path.name) if receipt else None
            if receipt is None or stamp is None:
                digests[path.name] = ""
            elif made and (made.size, made.mtime_ns) == (stamp.size, stamp.mtime_ns):
                digests[path.name] = made.digest
            else:
                digests[path.name] = digest_of_file(path, lambda _: self._progress.tick())
        return digests

    def _digest_of_text(self) -> str:
        if not self._text_digest:
            with unchanged({self._text: self._stamp}):
                self._text_digest = digest_of_file(self._text, lambda _: self._progress.tick())
        return self._text_digest

    def _audience(self) -> Audience:
        """Return who may read the shard: those who can read both its text and the tokenizer."""
        finder = GateFinder()
        finder.add(str(self._text), self._text.stat(), self._text.is_symlink())
        gates = finder.gates | self._recipe.tokenizer_gates
        return audience_past(gates, [os.path.realpath(self._paths.shard)])

    def _advance(self, length: int) -> None:
        self._progress.advance(length)
        self._progress.tick()


def _took_lock(descriptor: int, path: Path) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:  # Lustre is often mounted without locks
        return True
    with suppress(FileNotFoundError):  # the last holder removes the file
        return os.path.samestat(os.fstat(descriptor), path.stat())
    return False
