"""Both readers give the ids and the text of the tokenizer as the table's export loads it.

A real tokenizer takes seconds to load and compile, once in each process, so all their tests are here.
"""

import json

import pytest
from tokenizers import Tokenizer

from shardfeed.daemon.jobs.tokenizer.alterations import alteration_warnings
from tests.encoder import pipelines
from tests.encoder.agreement import PythonReader, agrees, mismatches
from tests.encoder.texts import texts
from tests.support.c_reader import CReader

pytestmark = pytest.mark.slow

EACH_PIPELINE = pytest.mark.parametrize("name", pipelines.NAMES)
PLAIN = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}


@EACH_PIPELINE
@pytest.mark.parametrize(("reader", "count"), [(CReader, 1000), (PythonReader, 150)])
def test_seeded_texts(name, reader, count):
    tokenizer = pipelines.loaded(name).backend
    assert list(mismatches(reader(pipelines.encoder_file(name)), tokenizer, 0, count)) == []


@pytest.mark.parametrize("name", ["qwen", "falcon", "unknowns"])
def test_every_character_of_the_first_two_planes(name):
    """These three have NFC, NFKC, letters, digits, punctuation and spaces between them."""
    reader, tokenizer = CReader(pipelines.encoder_file(name)), pipelines.loaded(name).backend
    characters = [chr(code) for code in range(0x20000) if not 0xD800 <= code < 0xE000]
    chunks = ("a".join(characters[at : at + 512]) for at in range(0, len(characters), 512))
    assert [chunk[0] for chunk in chunks if not agrees(reader, tokenizer, chunk)] == []


@pytest.mark.parametrize("name", ["qwen", "llama-2"])
@pytest.mark.parametrize("unit", ["thequick", " ", "\u0301\u0323\u0334\u0345"], ids=ascii)
def test_one_long_piece(name, unit):
    reader, tokenizer = CReader(pipelines.encoder_file(name)), pipelines.loaded(name).backend
    assert agrees(reader, tokenizer, f"a{unit * (70_000 // len(unit))}b")


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("sentencepiece", PLAIN),
        ("sentencepiece", PLAIN | {"split_special_tokens": True}),
        ("roberta", {}),
    ],
    ids=str,
)
def test_the_ids_are_those_that_a_user_of_transformers_gets(tmp_path, name, settings):
    from transformers import AutoTokenizer

    files = dict(pipelines.files_of(name))
    described = json.loads(files["tokenizer_config.json"]) | settings
    files["tokenizer_config.json"] = json.dumps(described).encode()
    loaded = pipelines.load(name, files, tmp_path)
    reader = CReader(pipelines.file_of(loaded) if settings else pipelines.encoder_file(name))
    theirs = AutoTokenizer.from_pretrained(tmp_path)  # where the export has put its copy
    theirs.add_tokens(["<THINK>", "<HALT>"], special_tokens=True)
    assert (reader.bos, reader.eos) == (theirs.bos_token_id, theirs.eos_token_id)
    for text in texts(0, 200, ["<s>", "<mask>", "<THINK>"]):
        ids = theirs.encode(text, add_special_tokens=False)
        assert reader.encode(text) == ids
        assert reader.decode(ids).decode() == theirs.decode(ids, clean_up_tokenization_spaces=False)


@pytest.mark.parametrize("name", pipelines.REAL)
def test_a_real_tokenizer_gives_the_ids_of_its_file(name):
    saved = Tokenizer.from_buffer(pipelines.files_of(name)["tokenizer.json"])
    saved.add_special_tokens(["<THINK>", "<HALT>"])
    assert list(mismatches(CReader(pipelines.encoder_file(name)), saved, 1, 300)) == []


@pytest.mark.parametrize("name", pipelines.REAL)
def test_of_the_real_tokenizers_only_smollm2_gets_other_ids_from_transformers(name):
    pipelines.require_a_class_that_alters()
    warnings = alteration_warnings(name, pipelines.loaded(name).pipeline)
    changes = ["Digits + ByteLevel becomes ByteLevel" in one.cause for one in warnings]
    assert changes == [True] * (name == "smollm2")


def test_the_size_of_gpt_neox():
    assert len(pipelines.encoder_file("gpt-neox")) <= 2_000_000
