"""The C reader with GPT-NeoX: its speed beside the libraries, its growth on one long piece, its size."""

import ctypes
import json
import subprocess
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from tests.support.c_reader import SOURCES, CReader, run_compiler
from tests.tools.benchmarks.measuring import launch, medians, reply_of, show

TEXT_LENGTH = 1500
LONG_PIECES = {
    "letters": "thequickbrownfox",
    "spaces": " ",
    "combining marks": "\u0301\u0323\u0334\u0345",
}
LONG_PIECE_PIPELINES = "gpt-neox", "qwen", "deepseek-2", "llama-2"


def run(folder, options):
    from tests.encoder import pipelines  # it imports tokenizers, which no other part needs

    encode_each = _driver(folder)
    data = pipelines.encoder_file("gpt-neox")
    _show_speed(folder, options, partial(encode_each, CReader(data)), pipelines.loaded("gpt-neox"))
    for name in LONG_PIECE_PIPELINES:
        _show_growth(
            name, partial(encode_each, CReader(pipelines.encoder_file(name))), options.runs
        )
    show("GPT-NeoX's encoder file, MB", len(data) / 1e6, at_most=2)
    run_compiler("-std=c99", "-Os", "-c", SOURCES / "shardfeed_bpe.c", "-o", folder / "small.o")
    sizes = subprocess.check_output(["size", folder / "small.o"], text=True).splitlines()[1]
    show("The reader's code at -Os, KB", int(sizes.split()[0]) / 1e3, at_most=12)


def _driver(folder):
    sources = SOURCES / "shardfeed_bpe.c", Path(__file__).with_suffix(".c")
    run_compiler("-O2", "-shared", "-fPIC", f"-I{SOURCES}", *sources, "-o", folder / "driver.so")
    function = ctypes.CDLL(str(folder / "driver.so")).encode_each
    function.restype = ctypes.c_ssize_t

    def encode_each(reader, texts):
        """The CPU seconds, and the count of ids."""
        encoded, count = [text.encode() for text in texts], len(texts)
        starts = (ctypes.c_char_p * count)(*encoded)
        sizes = (ctypes.c_size_t * count)(*map(len, encoded))
        ids = (ctypes.c_uint32 * (4 * max(sizes)))()
        count, capacity = ctypes.c_size_t(count), ctypes.c_size_t(len(ids))
        started = time.process_time()
        total = function(reader.handle, starts, sizes, count, ids, capacity)
        assert total > 0, total
        return time.process_time() - started, total

    return encode_each


def _texts():
    """Python's help, in turn with as much of its library."""
    from tests.encoder.texts import code, prose

    starts = range(0, min(len(prose()), len(code())) - TEXT_LENGTH, TEXT_LENGTH)
    return [whole[at : at + TEXT_LENGTH] for at in starts for whole in (prose(), code())]


def _show_speed(folder, options, encode_each, loaded):
    texts = _texts()
    megabytes = sum(len(text.encode()) for text in texts) / 1e6
    expected = sum(len(loaded.backend.encode(text, add_special_tokens=False)) for text in texts)
    assert encode_each(texts)[1] == expected
    job = {"texts": folder / "texts.json", "tokenizer": folder / "tokenizer.json", "path": []}
    job["texts"].write_text(json.dumps(texts))
    job["tokenizer"].write_text(json.dumps(loaded.pipeline.description))
    peers = [{"library": "tokenizers"}, {"library": "tiktoken"}]
    if options.newest_tokenizers:
        peers.append({"library": "tokenizers", "path": [options.newest_tokenizers]})

    def a_turn(process):
        print(file=process.stdin, flush=True)
        return reply_of(process)

    with ExitStack() as stack:
        measures = {"ours": lambda: encode_each(texts)[0]}
        for peer in peers:
            process = stack.enter_context(launch("encoder_peer", job | peer))
            if version := reply_of(process):
                a_turn(process)  # so that its cache is warm
                measures[f"{peer['library']} {version}"] = partial(a_turn, process)
            else:
                print(f"  {peer['library']} is not installed")
        seconds = medians(5 * options.runs, **measures)
    ours = seconds.pop("ours")
    for name, theirs in seconds.items():
        detail = f"{megabytes / ours:.1f} against {megabytes / theirs:.2f} MB/s"
        target = 15 if name.startswith("tokenizers 0.23") else None
        show(f"The C reader / {name}", theirs / ours, detail, at_least=target)


def _show_growth(name, encode_each, runs):
    """Linear time gives 1, and quadratic time 10."""
    for kind, unit in LONG_PIECES.items():
        pieces = [f"a{unit * (length // len(unit))}b" for length in (20_000, 200_000)]
        short, long = medians(
            5 * runs,
            short=lambda pieces=pieces: encode_each(pieces[:1])[0],
            long=lambda pieces=pieces: encode_each(pieces[1:])[0],
        ).values()
        detail = f"{long * 1000:.1f} ms for 200,000"
        show(
            f"Time for each of 200,000 / 20,000 {kind}, {name}",
            long / short / 10,
            detail,
            at_most=2,
        )
