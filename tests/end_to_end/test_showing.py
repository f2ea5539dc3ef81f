"""The commands that print or copy a running daemon's data. The tests share two daemons."""

import json
import os
import re
import signal
import subprocess
from types import SimpleNamespace

import pytest

from tests.support import tokenizers
from tests.support.building import mentions
from tests.support.commands import shardfeed_in_process
from tests.support.daemon import COMMAND, free_port, serving, shardfeed, until
from tests.support.root import Root

pytestmark = pytest.mark.slow
ODD_NAME = "web__[red]\x1b[2J.bin"
LONG_NAME = "code__" + "very-long-" * 4


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    tcp, root = f"tcp://127.0.0.1:{free_port()}", Root(tmp_path_factory.mktemp("shown"))
    tokenizer = tokenizers.save(root, tokenizers.byte_level())
    root.configure(server={"bind": tcp}, val={"docs_per_source": 2, "group_by": "^(.+?)__"})
    for name, count in ((ODD_NAME, 30), ("web__1.bin", 30), ("code__0.bin", 20)):
        texts = [f"{name[:3]} \x1b[31m fox {count}\nnumber {n}" for n in range(count)]
        root.shard(name, [tokenizer.encode(text).ids for text in texts])
    root.calibration()
    with serving(root) as daemon:
        yield SimpleNamespace(root=root, tcp=tcp, daemon=daemon, tokenizer=tokenizer)


@pytest.fixture(scope="module")
def troubled(tmp_path_factory):
    """A daemon on a root with no tokenizer, with long names, and with an error and a warning."""
    root = Root(tmp_path_factory.mktemp("troubled"))
    root.configure(val={"docs_per_source": 1}).shard(f"{LONG_NAME}valid.bin", [[9], [9, 9]])
    root.land(f"tokenized/{LONG_NAME}cut.bin", b"\7")
    data = root.calibration(LONG_NAME)
    with serving(root) as daemon:
        until(lambda: len(daemon.status()["problems"]) > 1)
        yield SimpleNamespace(root=root, daemon=daemon, data=data)


def saved(folder, state, encoding="utf-8"):
    (folder / "state.json").write_text(json.dumps(state), encoding)
    return folder / "state.json"


@pytest.mark.parametrize(
    ("way", "encoding", "run"),
    [("root", "utf-8-sig", shardfeed_in_process), ("tcp", "utf-16", shardfeed)],
    ids=["root", "tcp"],
)
def test_show_prints_each_ranks_rows_and_makes_no_pin(served, tmp_path, way, encoding, run):
    options = {"refresh_windows": 8, "world_size": 2, "run": way}
    ranks = [served.daemon.client.tokens(24, 4, rank=rank, **options) for rank in range(2)]
    state = saved(tmp_path, ranks[0].state_dict(), encoding)
    pins = served.root.pin_files()
    result = run("show", getattr(served, way), state, "--skip", 3, "--world-size", 2)
    assert (result.returncode, result.stderr) == (0, "")
    assert served.root.pin_files() == pins
    expected = []
    for rank, stream in enumerate(ranks):
        stream.skip(3)
        batch = next(stream)
        for row, (name, offset) in enumerate(stream.origins(batch)):
            text = served.tokenizer.decode(batch["tokens"][row].tolist(), skip_special_tokens=False)
            expected += ["", f"Rank {rank}, row {row}: {name}, offset {offset}", f"  {text}"]
    header, *lines = result.stdout.splitlines()
    assert header.startswith("Epoch 0, step 3, world size 2")
    assert lines == [line.replace("\x1b", r"\x1b").replace("\n", r"\n") for line in expected]


def test_show_gives_ids_where_there_is_no_tokenizer(troubled, tmp_path):
    stream = troubled.daemon.client.calibration(LONG_NAME, 200, role="query")
    result = shardfeed_in_process("show", troubled.root, saved(tmp_path, stream.state_dict()))
    row = next(stream)["idx"][0]
    assert mentions(result.stderr, "ids are shown", "no tokenizer")
    ids = " ".join(map(str, troubled.data.row(row, is_query=True)[0]))
    assert f"row 0: set {LONG_NAME}, row {row}, as a query\n  {ids}\n" in result.stdout


@pytest.mark.parametrize(
    ("content", "complaint", "run"),
    [
        (b"{\n'a'", "line 2, column 1", shardfeed),
        (b"PK\3\4\xff\xfe", "not JSON", shardfeed_in_process),
        (b'{"a": 1}', "lacks format", shardfeed_in_process),
    ],
)
def test_show_refuses_what_is_no_state(served, tmp_path, content, complaint, run):
    (tmp_path / "state.json").write_bytes(content)
    result = run("show", served.root, tmp_path / "state.json")
    assert (result.returncode, result.stdout) == (1, "")
    assert mentions(result.stderr, "state.json", complaint)


@pytest.mark.parametrize(
    ("file", "run"),
    [("tokenized/code__0.bin", shardfeed), ("val.bin", shardfeed_in_process)],
    ids=["shard", "val.bin"],
)
def test_inspect_decodes_documents(served, file, run):
    result = run("inspect", served.root / file, "--text", "--separator", 4)
    assert r": cod \x1b[31m fox 20\nnumber 1" in result.stdout
    assert "\x1b" not in result.stdout


def test_status_shows_the_corpus_by_source(served):
    sizes = {path.name: path.stat().st_size // 2 for path in (served.root / "tokenized").iterdir()}
    web, code = served.daemon.status()["corpus_sources"]
    assert (web["name"], web["shards"], code["name"]) == ("web", 2, "code")
    assert code["tokens"] + code["held_out"] == sizes["code__0.bin"]
    assert code["held_out"] == served.root.manifest["sources"][0]["end"]
    share = code["tokens"] / (code["tokens"] + web["tokens"])
    row = rf"code +{code['tokens']:,} +{code['held_out']} +{share:.1%} \N{{FULL BLOCK}}{{3}} +2"
    assert re.search(row, shardfeed_in_process("status", served.root).stdout)


def test_on_a_terminal_errors_come_first_in_colour_and_no_word_is_broken(troubled):
    root, daemon = troubled.root, troubled.daemon
    plain = shardfeed_in_process("status", root)
    terminal = {**os.environ, "FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "80"}
    terminal.pop("NO_COLOR", None)
    shown = shardfeed("status", root, env=terminal)
    assert shown.stderr.startswith("\x1b[31merror: ")
    assert "\x1b[33mwarning: " in shown.stderr
    errors, rest = (re.sub(r"\x1b\[\d+m", "", text) for text in (shown.stderr, shown.stdout))
    assert all(len(line) <= 80 or len(line.split()) == 1 for line in (errors + rest).splitlines())
    assert errors.split() == plain.stderr.split()
    assert {LONG_NAME, daemon.snapshot(LONG_NAME)} <= set(rest.replace(";", " ").split())


def test_status_watch_shows_a_trainer(served):
    stream = served.daemon.client.calibration("v6", 300, run="watched")
    next(stream)
    with subprocess.Popen(
        [*COMMAND, "status", served.root, "--watch"], stdout=subprocess.PIPE, text=True
    ) as watch:
        row = next(line for line in watch.stdout if "watched" in line and "calibration" in line)
        watch.send_signal(signal.SIGINT)
    assert (row.split()[1:6], watch.returncode) == (["calibration", "watched", "0/1", "0", "1"], 0)


def test_fetch_copies_the_bpe_table(served, tmp_path):
    name = "tokenizer.bpe.bin"
    assert shardfeed_in_process("fetch", served.tcp, name, "-o", tmp_path).returncode == 0
    assert (tmp_path / name).read_bytes() == (served.root / name).read_bytes()
