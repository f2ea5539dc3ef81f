"""Text to shards: its CPU beside datatrove's, how it spreads over processes, and its memory."""

import json
import os
import shutil
import sys
import sysconfig
from pathlib import Path

import numpy as np

from tests.support.daemon import COMMAND, free_port, shardfeed
from tests.support.root import Root
from tests.tools.benchmarks.measuring import cost_of, show

TOKENIZER = "openai-community/gpt2"
FILE_BYTES = 25_000_000
DATATROVE = """
import sys
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer

text, tokenizer, output = sys.argv[1:]
step = DocumentTokenizer(output, tokenizer, "<|endoftext|>", shuffle_documents=False)
step.run(JsonlReader(text).run())
"""


def run(folder, options):
    """Each figure is of one turn, since a turn takes up to a minute. Starting the processes counts."""
    small, large = _root(folder / "small", 4), _root(folder / "large", 20)
    (hiding := folder / "hiding").mkdir()
    (hiding / "gigatoken.py").write_text("raise ImportError")
    slow = {"env": {**os.environ, "PYTHONPATH": str(hiding)}}

    arguments = small / "text", small / "tokenizer/tokenizer.json", folder / "datatrove"
    theirs = _megabytes(small) / cost_of([sys.executable, "-c", DATATROVE, *arguments])["cpu"]
    one_core = _tokenize(small, COMMAND, preexec_fn=lambda: os.sched_setaffinity(0, [0]), **slow)
    for name, ours, target in (
        ("with `fast`", _megabytes(large) / _tokenize(large, COMMAND)["cpu"], 10),
        ("without", _megabytes(small) / one_core["cpu"], 0.9),
    ):
        detail = f"{ours:.1f} against {theirs:.1f} MB"
        show(f"Text a CPU second, {name} / datatrove", ours / theirs, detail, at_least=target)

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    torchrun += ["--master-addr", "127.0.0.1", "--master-port", str(free_port()), "-m", "shardfeed"]
    two = _tokenize(small, torchrun, **slow)["seconds"]
    detail = f"{two:.0f} against {one_core['seconds']:.0f} s"
    show("Two processes of torchrun / one core", one_core["seconds"] / two, detail, at_least=1.7)

    few, many = (_builders_memory(large, files) for files in (2, 20))
    detail = f"{many / 1e6:.0f} against {few / 1e6:.0f} MB"
    show("The builder's memory, a file of 500 MB / 50 MB", many / few, detail, at_most=1.5)


def paragraphs():
    """Code, comments and docstrings from this Python's own library."""
    library = Path(sysconfig.get_path("stdlib"))
    paths = sorted([*library.glob("*.py"), *library.glob("[a-r]*/*.py")])
    return [one for path in paths for one in path.read_text(errors="replace").split("\n\n") if one]


def _root(path, files):
    """Each document is ten paragraphs, drawn at random."""
    root, random, drawn = Root(path), np.random.default_rng(0), np.array(paragraphs(), object)
    (root / "text").mkdir()
    for number in range(files):
        with open(root / f"text/{number:02}.jsonl", "w") as file:
            written = 0
            while written < FILE_BYTES:
                text = "\n\n".join(drawn[random.integers(len(drawn), size=10)])
                written += file.write(json.dumps({"text": text}) + "\n")
    assert shardfeed("init", root, "--tokenizer", f"hf:{TOKENIZER}").returncode == 0
    os.sync()
    return root


def _megabytes(root):
    return sum(path.stat().st_size for path in (root / "text").iterdir()) / 1e6


def _tokenize(root, command, **options):
    shutil.rmtree(root / "tokenized")
    return cost_of([*command, "tokenize", root], **options)


def _builders_memory(source, files):
    root = Root(source.path.parent / f"joined-{files}")
    root.configure(shards={"separator": 50256}, bpe={"source": str(source / "tokenizer")})
    parts = sorted((source / "text").iterdir())[:files]
    root.land("text/a.jsonl", b"".join(map(Path.read_bytes, parts)))
    return cost_of([*COMMAND, "build", root])["memory"]
