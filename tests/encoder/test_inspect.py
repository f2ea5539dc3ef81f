"""`shardfeed inspect` of a tokenizer, and of an encoder file."""

import pytest
from tokenizers import Tokenizer, models, normalizers

from shardfeed.daemon.cli.inspection.files import describe
from shardfeed.daemon.jobs.encoder.compiler import compile_encoder
from shardfeed.daemon.jobs.tokenizer.pipeline import Pipeline
from shardfeed.daemon.problems import InputError
from tests.encoder import pipelines
from tests.support import tokenizers
from tests.support.building import mentions
from tests.support.daemon import shardfeed


def described(path):
    return "\n".join(describe(path, None, None))


@pytest.mark.slow
def test_an_encoder_file(root):
    result = shardfeed("inspect", root.land("any name", pipelines.encoder_file("falcon")))
    assert (result.returncode, result.stderr) == (0, "")
    assert mentions(result.stdout, "an encoder file of format 1")
    assert mentions(result.stdout, "Tokens: 2,505")
    assert mentions(result.stdout, "bos: 2500 '<s>'")
    assert mentions(result.stdout, "Special tokens", "2503 '<THINK>'")
    assert mentions(result.stdout, "Pre-tokenizer: Punctuation, ByteLevel, Digits, Split")


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda data: data[:6], "damaged encoder file: its header"),
        (lambda data: data[:-1], "damaged encoder file: it does not match its checksum"),
        (lambda data: data[:4] + b"\2" + data[5:], "version 2.* Upgrade shardfeed"),
    ],
    ids=["header", "cut", "newer"],
)
def test_an_encoder_file_that_cannot_be_read(root, change, said):
    data = compile_encoder(Pipeline.of(Tokenizer(models.BPE({"a": 0}, [])))).pack()
    with pytest.raises(InputError, match=said):
        described(root.land("tokenizer.enc.bin", change(data)))


@pytest.mark.slow
def test_a_tokenizer_and_its_text_stays_text(root):
    tokenizer = tokenizers.byte_level()
    tokenizer.add_special_tokens(["\x1b[31m"])
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("\x9b"), normalizers.Lowercase()]
    )
    tokenizers.save(root, tokenizer)
    result = shardfeed("inspect", root / "tokenizer")
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.replace("\n", "").isprintable()
    assert mentions(result.stdout, "eos: 1 '<eos>'")
    assert mentions(result.stdout, "Special tokens: 0 '<pad>'", r"\x1b[31m")
    assert mentions(result.stdout, "ByteLevel", "add_prefix_space=false")
    assert mentions(result.stdout, "cannot hold its normalizer Lowercase")


@pytest.mark.slow
def test_a_lone_file(root):
    assert mentions(
        described(root.land("a.json", tokenizers.byte_level().to_str().encode())), "can hold it"
    )
    assert mentions(
        described(root.land("a.model", tokenizers.sentencepiece_model())), "bos: 1 '<s>'"
    )
    with pytest.raises(InputError, match="cannot load it"):
        described(root.land("tokenizer.json", b"{"))


def test_a_tokenizer_that_is_not_bpe(root):
    tokenizer = Tokenizer(models.WordPiece({"[UNK]": 0, "a": 1}, unk_token="[UNK]"))
    tokenizer.add_special_tokens(["[SEP]"])
    tokenizers.save(root, tokenizer)
    text = described(root / "tokenizer")
    assert mentions(text, "a WordPiece tokenizer")
    assert mentions(text, "Special tokens: 2 '[SEP]'")
    assert mentions(text, "not BPE")
