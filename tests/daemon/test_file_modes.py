"""Nothing that the daemon writes is open to users who cannot read what it was made from."""

import os
import shutil
import stat

import pytest

from shardfeed.daemon.store import outputs
from shardfeed.daemon.watching.scan import scan, scan_again
from tests.support import tokenizers
from tests.support.in_process import Jobs
from tests.support.root import documents, val_of

VAL, TOKENIZER = ("val.bin", "val.json"), ("tokenizer.bpe.bin", "tokenizer.enc.bin")
SHARD = "tokenized/web/a.bin"


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture
def root(usual_umask, root):
    root.shard("web/a.bin", documents(0))
    return root


def modes(root, *names):
    return {stat.S_IMODE((root / name).stat().st_mode) for name in names}


def build(root):
    with Jobs(root, serving=False) as jobs:
        jobs.run()


@pytest.mark.parametrize(
    ("closed", "mode", "expected"),
    [
        (SHARD, 0o644, 0o644),
        (SHARD, 0o600, 0o600),
        (SHARD, 0o640, 0o640),
        (SHARD, 0o604, 0o600),
        ("tokenized/web", 0o700, 0o600),
        ("tokenized/web", 0o711, 0o644),
        ("tokenized", 0o750, 0o640),
        pytest.param(".", 0o700, 0o644, id="a folder that closes the outputs too"),
    ],
)
def test_val_follows_its_shards_from_the_first_byte(root, monkeypatch, closed, mode, expected):
    root.shard("public.bin", documents(1))
    (root / closed).chmod(mode)
    while_written, writer = set(), outputs.AlignedWriter

    def watched_writer(descriptor, offset):
        while_written.add(stat.S_IMODE(os.fstat(descriptor).st_mode))
        return writer(descriptor, offset)

    monkeypatch.setattr(outputs, "AlignedWriter", watched_writer)
    build(root)
    assert modes(root, *VAL) == while_written == {expected}


def test_a_link_to_a_shard_in_a_closed_folder(root, tmp_path):
    (vault := tmp_path / "vault").mkdir(0o700)
    (root / SHARD).rename(vault / "a.bin")
    (root / SHARD).symlink_to(vault / "a.bin")
    build(root)
    assert modes(root, *VAL) == {0o600}


def test_an_output_outside_the_closed_root(root, tmp_path):
    root.configure(val={"path": "../val.bin"}).path.chmod(0o700)
    build(root)
    assert modes(tmp_path, *VAL) == {0o600}


def test_what_is_no_input_closes_nothing(root):
    (root / "tokenized/lost+found").mkdir(0o700)
    root.land("tokenized/notes.txt", b"private").chmod(0o600)
    root.calibration()
    (root / "v6_tokenize.txt").chmod(0o600)
    build(root)
    assert modes(root, *VAL) == {0o644}


@pytest.mark.skipif(os.geteuid() != 0, reason="giving files to other groups needs root")
def test_an_output_goes_to_the_one_group_that_may_read_all_its_inputs(root):
    os.chown(root / SHARD, -1, 4321)
    (root / SHARD).chmod(0o640)
    build(root)
    assert (modes(root, *VAL), (root / "val.bin").stat().st_gid) == ({0o640}, 4321)
    root.shard("of_another_group.bin", documents(1))
    (root / "tokenized/of_another_group.bin").chmod(0o640)
    build(root)
    assert modes(root, *VAL) == {0o600}


@pytest.mark.slow
def test_a_chmod_after_the_build_is_followed_both_ways_by_its_own_outputs(root):
    tokenizers.save(root, tokenizers.byte_level())
    with Jobs(root) as jobs:
        jobs.run()
        versions = jobs.versions
        for name, made, others in ((SHARD, VAL, TOKENIZER), ("tokenizer", TOKENIZER, VAL)):
            for mode, expected in ((0o700, 0o600), (0o755, 0o644)):
                (root / name).chmod(mode)
                jobs.scan().run()
                assert (modes(root, *made), modes(root, *others)) == ({expected}, {0o644})
        assert jobs.versions == versions
    assert not list(root.path.glob("*.bak"))


def test_an_output_stays_closed_while_it_holds_what_a_private_file_gave(root):
    public = root.shard("public.bin", documents(1))
    (root / SHARD).chmod(0o600)
    build(root)
    held = root.val
    root.land(SHARD, b"odd")  # public and rejected, so that its last good head stays
    build(root)
    assert (root.val, modes(root, *VAL)) == (held, {0o600})
    shutil.rmtree(root / "tokenized")
    (root / "val.bin").unlink()
    build(root)
    assert (root.val, modes(root, *VAL)) == (held, {0o600})
    root.shard("public.bin", public)
    build(root)
    assert (root.val, modes(root, *VAL)) == (val_of(public), {0o644})


@pytest.mark.slow
def test_the_table_of_a_private_tokenizer_that_is_gone_stays_closed(root):
    tokenizers.save(root, tokenizers.byte_level())
    (root / "tokenizer").chmod(0o700)
    build(root)
    shutil.rmtree(root / "tokenizer")
    for name in TOKENIZER:
        (root / name).unlink()
    build(root)
    assert modes(root, *TOKENIZER) == {0o600}


def test_shards_that_are_closed_to_the_daemon_too(root, monkeypatch):
    with Jobs(root) as jobs:
        jobs.run()
        real_open = os.open

        def refusing_open(path, *more):
            if path == root / "tokenized/web":
                raise PermissionError(13, os.strerror(13))
            return real_open(path, *more)

        with monkeypatch.context() as patch:
            patch.setattr(os, "open", refusing_open)
            jobs.scan()
        jobs.run()
        assert modes(root, *VAL) == {0o600}


def test_a_private_shard_is_noticed_without_a_whole_scan(root):
    with Jobs(root) as jobs:
        spec = jobs.scheduler.specs["val"]
    before = scan(spec)
    (root / SHARD).chmod(0o600)
    assert before.gates < scan_again(spec, before, {"web/a.bin"}, id).gates == scan(spec).gates


@pytest.mark.parametrize(("strangers", "shards"), [(0o600, 0o644), (0o644, 0o600)])
def test_a_backup_is_as_closed_as_its_original_and_as_the_inputs(root, strangers, shards):
    root.land("val.bin", b"a stranger's").chmod(strangers)
    (root / SHARD).chmod(shards)
    build(root)
    assert (modes(root, "val.bin.bak"), modes(root, "val.bin")) == ({0o600}, {shards})


def test_the_state_is_closed_to_other_users_also_where_it_was_left_open(root):
    state = root / ".shardfeed"

    def open_to_all():
        return {path.name for path in state.iterdir() if path.stat().st_mode & stat.S_IRWXO}

    (root / SHARD).chmod(0o600)
    with Jobs(root) as jobs:
        jobs.run()
        assert (state / "catalog.sqlite-wal").exists()
        assert open_to_all() == {"format", "lock"}

    # This is the root as the release before this rule left it.
    for record in state.glob("outputs/*.audience"):
        record.unlink()
    (state / "pins").mkdir()
    copies = "val.bin.bak", "val.bin.3.bak"
    for name in (*copies, ".shardfeed/daemon.log", ".shardfeed/daemon.log.1"):
        (root / name).touch()
    for path in (*state.iterdir(), *map(root.__truediv__, VAL)):
        path.chmod(0o755 if path.is_dir() else 0o644)
    build(root)
    assert (open_to_all(), modes(root, *VAL, *copies)) == ({"format", "lock"}, {0o600})


@pytest.mark.slow
def test_turning_the_tokenizer_off_and_on_does_not_open_its_table(root):
    tokenizers.save(root, tokenizers.byte_level())
    (root / "tokenizer").chmod(0o700)
    build(root)
    shutil.rmtree(root / "tokenizer")
    for source in (False, "tokenizer"):
        build(root.configure(bpe={"source": source}))
    assert modes(root, *TOKENIZER) == {0o600}
