"""Building fuzz.c with the sanitizers, and running it on the small tokenizers."""

import json
import subprocess
from pathlib import Path

from tests.encoder import pipelines
from tests.encoder.texts import texts
from tests.support.c_reader import SOURCES, STRICT, run_compiler

SANITIZERS = "-fsanitize=address,undefined", "-fno-sanitize-recover=all"


def fuzz(folder, seed, rounds, seconds):
    """Run the fuzzer. Return how many files it opened and refused, and how many texts it encoded."""
    program, samples, files, added = folder / "fuzz", folder / "texts", [], set()
    source = Path(__file__).with_name("fuzz.c")
    run_compiler(*STRICT, *SANITIZERS, "-O1", "-g", f"-I{SOURCES}", source, "-o", program)
    for name in pipelines.TRAINED:
        files.append(folder / name)
        files[-1].write_bytes(pipelines.encoder_file(name))
        added |= {
            one["content"] for one in pipelines.loaded(name).pipeline.description["added_tokens"]
        }
    samples.write_bytes(
        b"".join(text.encode() + b"\xff" for text in texts(seed, 5000, sorted(added)))
    )
    command = [program, *map(str, (seed, rounds, seconds)), samples, *files]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, ""), result.stderr
    return json.loads(result.stdout)
