"""The tutorials, run from their pages. Each line that a page shows must be in the real output."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.autostarted import stop_daemons_on
from tests.support.manual import blocks_of
from tests.support.repository import REPOSITORY
from tests.support.tokenizers import require_hub

pytest.importorskip("accelerate")
pytestmark = pytest.mark.slow


def follow(name, folder, shortcuts=()):
    """Run a tutorial's commands in `folder`, and return all that they print.

    Each of the `shortcuts` replaces a piece of the page with one that takes less time.
    """
    (folder / "docs").symlink_to(REPOSITORY / "docs")
    blocks = blocks_of(f"docs/1-tutorials/{name}.md")
    script = "set -e\n"
    for language, text, file in blocks:
        if file:
            script += f"cat > {file} <<'END'\n{text}END\n"
        elif language == "sh":
            script += re.sub(r"^pip install.*\n", "", text, flags=re.M)
    for printed, quicker in shortcuts:
        assert printed in script
        script = script.replace(printed, quicker)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    try:
        done = subprocess.run(
            ["bash", "-c", script],
            cwd=folder,
            env={**os.environ, "PATH": path},
            capture_output=True,
            text=True,
        )
    finally:
        for root in folder.glob("*/data"):
            stop_daemons_on(root)
    assert done.returncode == 0, done.stderr
    shown = [
        line for language, text, _ in blocks if language == "text" for line in text.splitlines()
    ]
    assert len(shown) > 10
    assert [line for line in shown if not re.search(pattern_of(line), done.stdout)] == []
    return done.stdout


def pattern_of(line):
    """Numbers, bars and spacing may differ. So may whatever follows "...", "answer" or "found:"."""
    fixed = re.match(r".*?(?=\.\.\.|answer|(?<=found:)|$)", line.replace("\N{FULL BLOCK}", ""))[0]
    words = (map(re.escape, re.split(r"\d[\d.,]*", word)) for word in fixed.split())
    return r"\s+".join(r"\d[\d.,]*".join(parts) for parts in words)


def numbers_after(label, output):
    return [float(number) for number in re.findall(rf"{label} (\d+\.\d+)", output)]


def test_a_run_that_is_killed_and_resumed_on_two_ranks_has_the_same_losses(tmp_path):
    require_hub("openai-community/gpt2")
    shortcuts = [
        ("step % 20", "step % 2"),
        ("step == 100", "step == 10"),
        ("--die-at 50\n", "--die-at 5 || test $? = 137\n"),
    ]
    output = follow("pretrain", tmp_path, shortcuts)
    assert re.findall(r"step (\d+):", output) == 2 * ["2", "4", "6", "8", "10"]
    assert numbers_after("at most", output)[0] < 0.01
    assert (tmp_path / "pretrain/losses.png").stat().st_size


def test_tuning_on_conversations_lowers_the_validation_loss(tmp_path):
    require_hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    shortcuts = [
        ("max_steps=10, save_steps=10", 'max_steps=1, save_strategy="no"'),
        ('"seq_len": 256, "batch_size": 2', '"seq_len": 64, "batch_size": 1'),
        ("max_new_tokens=24", "max_new_tokens=2"),
        (
            "python tune.py",
            "sed -i.bak 's/^docs_per_source.*/docs_per_source = 3/' data/shardfeed.toml; python tune.py",
        ),
    ]
    before, after = numbers_after("validation loss", follow("conversations", tmp_path, shortcuts))
    assert after < before


def test_the_student_comes_closer_to_its_teacher(tmp_path):
    pytest.importorskip("mlx")
    require_hub("sentence-transformers/all-MiniLM-L6-v2")
    shortcuts = [("part-0.parquet\n", "part-0.parquet --samples 150\n")]
    first, *_, last = numbers_after("cosine", follow("distil", tmp_path, shortcuts))
    assert last > first
