"""After `init`, sets made with real tokenizers give right rows, and the original loader's stay."""

import json

import pytest
from tokenizers import Tokenizer, processors

from shardfeed.daemon.cli.init.command import init
from shardfeed.daemon.config.load import load_config
from tests.support import tokenizers
from tests.support.building import mentions
from tests.support.real_text import texts, tokenizer_file
from tests.support.root import Root
from tests.support.sets import build_set, land_lines

EOS_AND_PAD = {
    "sentence-transformers/all-MiniLM-L6-v2": (102, 0),
    "FacebookAI/roberta-base": (2, 1),
    "openai-community/gpt2": (50256, 50256),
    "google-t5/t5-small": (1, 0),
    "HuggingFaceTB/SmolLM2-135M-Instruct": (2, 2),
}


@pytest.fixture
def root(tmp_path):
    return Root(tmp_path / "data")


def save_from_hub(root, name):
    from huggingface_hub import hf_hub_download

    root.land("tokenizer/tokenizer.json", tokenizer_file(name).read_bytes())
    with open(hf_hub_download(name, "tokenizer_config.json"), "rb") as settings:
        root.land("tokenizer/tokenizer_config.json", settings.read())
    tokenizer = Tokenizer.from_file(str(tokenizer_file(name)))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def ids_after_init(root):
    init(root.path)
    section = load_config(root.path).calibration
    return section.bos, section.eos, section.pad


@pytest.mark.slow
@pytest.mark.parametrize("name", EOS_AND_PAD)
@pytest.mark.parametrize("form", ["special tokens", "bare", "padded"])
def test_real_text(root, name, form):
    tokenizer, (eos, pad) = save_from_hub(root, name), EOS_AND_PAD[name]
    # Some of these are comments, which begin with the id 2 in GPT-2.
    sample = [text[:300] for text in texts("prose") + texts("modules")]
    lines = [one.ids for one in tokenizer.encode_batch(sample, add_special_tokens=form != "bare")]
    width = max(map(len, lines)) if form == "padded" else 0
    land_lines(root, [line + [pad] * (width - len(line)) for line in lines], width=768)
    before = build_set(root)
    assert (before.rows, "calibration.bos" in before.problems) == (None, True)
    init(root.path)
    after = build_set(root)
    assert after.rows == [line if line[-1] == eos else [*line, eos] for line in lines]
    assert (after.problems, after.status["width"], after.status["framing"]["pad"]) == ("", 768, pad)


@pytest.mark.slow
@pytest.mark.parametrize("name", EOS_AND_PAD)
@pytest.mark.parametrize("highest", [9000, 262_000])
def test_the_original_loader_s_set_stays_beside_any_tokenizer(root, name, highest):
    save_from_hub(root, name)
    land_lines(root, [[2, highest, *range(50, 50 + n)] for n in range(20)], width=768)
    before = build_set(root)
    init(root.path)
    assert (build_set(root), before.status["width"]) == (before, 640)


@pytest.mark.parametrize("settings", [{}, {"eos_token": "<sep>"}, {"pad_token": "<unk>"}])
def test_it_stays_beside_its_own_tokenizer_too(root, settings):
    tokenizers.save(root, tokenizers.byte_level())
    root.land("tokenizer/tokenizer_config.json", json.dumps(settings).encode())
    land_lines(root, [[2, 50, 60], [2, 70]])
    assert ids_after_init(root) == (2, 1, 0)


def test_the_template_s_eos_wins_over_eos_token(root):
    tokenizer = tokenizers.byte_level()
    template = processors.TemplateProcessing(single="$A <sep>", special_tokens=[("<sep>", 4)])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    tokenizers.save(root, tokenizer)
    assert ids_after_init(root) == (2, 4, 0)


def test_a_special_token_that_ends_the_lines_is_taken_for_eos(root, capsys):
    tokenizers.save(root, tokenizers.byte_level())
    root.land("tokenizer/tokenizer_config.json", b'{"eos_token": "<unk>"}')
    land_lines(root, [[50, 4, 0, 0], [50, 60, 70, 4], [60, 4, 0, 0]])
    assert ids_after_init(root) == (2, 4, 0)
    assert mentions(capsys.readouterr().out, "Check", "calibration.eos")


def test_lines_that_open_with_an_ordinary_token_make_it_unsure(root, capsys):
    tokenizers.save(root, tokenizers.byte_level())
    land_lines(root, [[101, 50 + n] for n in range(10)])
    init(root.path)
    assert mentions(capsys.readouterr().out, "Check", "calibration.bos")


def test_word_pieces_with_no_tokenizer_json(root):
    root.land("tokenizer/vocab.txt", b"the\n[UNK]\nfox\n[PAD]\n[CLS]\n[SEP]\n")
    assert ids_after_init(root) == (4, 5, 3)
