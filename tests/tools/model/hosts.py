"""Two real daemons, and bringing each one's root to what the model says it holds."""

import hashlib
import shutil
import threading
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

from shardfeed import UnreachableError
from shardfeed.daemon.corpus.snapshot import Corpus
from shardfeed.protocol.objects import versions_in
from shardfeed.protocol.streams.validation.format import Manifest
from shardfeed.protocol.streams.validation.piece import Piece
from tests.support.daemon import Daemon, until
from tests.support.root import Root
from tests.tools.model.contents import QUOTES, is_masked, mask_file, shard_file
from tests.tools.model.files import Files, Past, sample_set

RIGHT_SHARDS = {"dir": "tokenized", "dtype": "uint16", "separator": 4}
# Nothing is asserted of this time. It only decides which host serves a stream that is slow to move.
_OUTAGE_SECONDS = 1.0


class Host:
    def __init__(self, path):
        self.root = Root(path).configure(
            watch={"settle_seconds": 0.01, "rescan_seconds": 1}, server={"feeders": 1}
        )
        self.daemon = Daemon(self.root)
        self.files = Files()
        self.is_up = False
        self.corpora = {}
        """The files behind each version of the corpus that it has had."""
        self.snapshot = None
        self._write_settings(self.files)

    @property
    def has_a_fault(self):
        """Whether a setting is wrong for the shards, or reserves a name that no shard has."""
        names = [entry for entry in self.files.val.reserved if "*" not in entry]
        return self.root.sections["shards"] != RIGHT_SHARDS or set(names) - self.files.shards.keys()

    def start(self):
        if not self.is_up:
            self.daemon.start()
            self.is_up = True
            self._settle()

    def kill(self):
        if self.is_up:
            self.daemon.kill()
            self.is_up = False

    def wipe(self):
        """Remove the state folder. A daemon that is up then starts again by itself."""
        started = self.is_up and self.daemon.status()["started"]

        def has_started_again():
            with suppress(UnreachableError):
                return self.daemon.status()["started"] != started

        shutil.rmtree((self.root / ".shardfeed").rename(self.root / ".wiped"))
        if self.is_up:
            until(has_started_again, what="the daemon to notice the wipe")
            self._settle()
        self.start()

    def hold(self, files):
        """Change the root, and wait until the daemon serves it as it is."""
        before, self.files = self.files, files
        if (files.val, files.shape) != (before.val, before.shape):
            self._write_settings(files)
            self._reload()
        for name, version in files.sets.items():
            if version != before.sets.get(name):
                self._replace_set(name, version)
        if _contents(files) != _contents(before):
            self._change_shards(before.shards, files.shards)
        if self.is_up:
            self._settle()

    def digests_in(self, corpus):
        """Return each shard's digest by its name, or None if this host does not have that corpus."""
        with suppress(FileNotFoundError):
            shards = Corpus.parse(self._stored(f"corpus/{corpus}")).shards
            return {shard.name: shard.digest for shard in shards}

    def documents_in(self, version):
        """Return the documents of a version of val.bin, or None if this host does not have it."""
        with suppress(FileNotFoundError):
            manifest, documents = Manifest.parse(self._stored(f"val/{version}")), set()
            for source in manifest.sources:
                piece = Piece.parse(self._stored(source.piece))
                tokens = manifest.encoding.read(piece.tokens).tolist()
                documents |= {tuple(tokens[start:stop]) for start, stop in piece.bounds.tolist()}
            return documents

    @contextmanager
    def with_wrong_settings(self, wrong):
        self.root.configure(shards=wrong)
        self._reload()
        try:
            yield
        finally:
            self.root.configure(shards=RIGHT_SHARDS)
            self._reload()
        self._settle()

    def _stored(self, key):
        return (self.root / f".shardfeed/store/{key}").read_bytes()

    def _write_settings(self, files):
        val, calibration = files.val._asdict(), files.shape._asdict()
        self.root.configure(shards=RIGHT_SHARDS, val=val, calibration=calibration)

    def _reload(self):
        if self.is_up:
            self.daemon.reload()
            self.daemon.settle()

    def _replace_set(self, name, version):
        before = self.is_up and self.daemon.snapshot(name)
        self.root.calibration(name, sample_set(version))
        if self.is_up:
            until(lambda: self.daemon.snapshot(name) != before, what=f"the set {name}")

    def _change_shards(self, old, new):
        folder = self.root / "tokenized"
        gone = {shard: name for name, shard in old.items() if name not in new}
        for name, shard in new.items():
            was, data = old.get(name), shard_file(shard.origin, shard.size)
            if is_masked(shard.origin) and was != shard:  # a mask lands before its shard
                self.root.land(f"tokenized/{name}.loss", mask_file(shard.origin, shard.size))
            if shard in gone:
                (folder / gone.pop(shard)).rename(folder / name)
            elif was and was.origin == shard.origin and was.size < shard.size:
                with open(folder / name, "ab") as file:
                    file.write(data[2 * was.size :])
            elif was != shard:
                self.root.land(f"tokenized/{name}", data)
        for name in gone.values():
            (folder / name).unlink()
        for name in old.keys() - new.keys():
            (folder / f"{name}.loss").unlink(missing_ok=True)

    def _settle(self):
        digests = _digests(self.files)

        def has_every_shard():
            self.daemon.settle()
            snapshot = self.daemon.corpus()["snapshot"]
            return snapshot and self.digests_in(versions_in(snapshot)[0]) == digests and snapshot

        self.snapshot = until(has_every_shard, what="the corpus to hold every shard")
        self.corpora[versions_in(self.snapshot)[0]] = self.files


class Hosts:
    """The first endpoint and its replica. Examples share them, since a start is costly."""

    def __init__(self, folder):
        self.first, self.replica = self.both = Host(folder / "first"), Host(folder / "replica")
        self.past = Past()
        self._quotes = {}
        """By version of val.bin."""
        self._stack = ExitStack()

    def __enter__(self):
        for host in self.both:
            self._stack.push(host.daemon)
        return self

    def __exit__(self, *_):
        self._stack.close()

    def reset(self, files):
        self.past = Past()
        self.past.add(files)
        for host in self.both:
            host.corpora.clear()
            host.hold(files)
            host.start()

    def files_of(self, snapshot):
        """A stream that holds out more, or leaves out masked shards, has a corpus of its own."""
        corpus, _ = versions_in(snapshot)
        known = self.first.corpora.get(corpus) or self.replica.corpora.get(corpus)
        if not known:
            host = self.first if self.first.digests_in(corpus) else self.replica
            digests = host.digests_in(corpus)
            held = (host.files, *reversed(host.corpora.values()))
            alike = (_without_masked(files, keeping=digests) for files in held)
            known = next((files for files in alike if _digests(files) == digests), None)
            assert known, f"a snapshot has shards that no root has held: {digests}"
            host.corpora[corpus] = known
        return known

    def quotes_validated_in(self, snapshot):
        """Return the quotes that are documents of the snapshot's version of val.bin."""
        _, version = versions_in(snapshot)
        if version not in self._quotes:
            documents = self.first.documents_in(version) or self.replica.documents_in(version)
            self._quotes[version] = {at for at, quote in enumerate(QUOTES) if quote in documents}
        return self._quotes[version]

    def waiting_for(self, action):
        """If `action` waits for the first endpoint, that is brought back, as its user would do."""
        if self.first.is_up:
            return action()
        timer = threading.Timer(_OUTAGE_SECONDS, self.first.start)
        timer.start()
        try:
            return action()
        finally:
            timer.cancel()
            timer.join()


def _digests(files):
    """Return each shard's digest by its name. A shard this small is sampled whole."""
    return {
        name: hashlib.sha256(shard_file(shard.origin, shard.size)).hexdigest()[:24]
        for name, shard in files.shards.items()
    }


def _without_masked(files, keeping):
    left_out = files.masked() - keeping.keys()
    return replace(
        files, shards={name: one for name, one in files.shards.items() if name not in left_out}
    )


def _contents(files):
    return {name: (shard.origin, shard.size) for name, shard in files.shards.items()}
