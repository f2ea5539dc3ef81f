"""The encoder file of a SentencePiece BPE model gives the ids of SentencePiece itself."""

import json
import random

import pytest
from sentencepiece import SentencePieceProcessor

from shardfeed.daemon.jobs.encoder.check import check
from shardfeed.daemon.jobs.tokenizer.loader import load_for_command
from tests.encoder import pipelines
from tests.encoder.texts import texts
from tests.support.c_reader import CReader
from tests.support.tokenizers import sentencepiece_model

pytestmark = pytest.mark.slow


def spaced_texts(count, words=()):
    """Short texts of spaces and of the mark that stands for them, alone and around words."""
    rng, parts = random.Random(0), [" ", " ", "  ", "▁", "\n", "\t", "the", "a", "世", *words]
    return ["".join(rng.choices(parts, k=rng.randint(0, 7))) for _ in range(count)]


def differences(model, some_texts, **config):
    files = {"tokenizer.model": model}
    if config:
        files["tokenizer_config.json"] = json.dumps(config).encode()
    loaded = load_for_command("source", files)
    check(data := pipelines.file_of(loaded), loaded.pipeline)
    ours, theirs = CReader(data), SentencePieceProcessor(model_proto=model)
    return [text for text in some_texts if ours.encode(text) != theirs.encode(text)]


@pytest.mark.parametrize("drops_spaces", [True, False], ids=["drops spaces", "keeps spaces"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"byte_fallback": True},
        {"add_dummy_prefix": False},
        {"split_by_whitespace": False, "allow_whitespace_only_pieces": True},
    ],
    ids=str,
)
def test_varied_text(options, drops_spaces):
    model = sentencepiece_model(
        normalization_rule_name="identity",
        remove_extra_whitespaces=drops_spaces,
        vocab_size=700,
        **options,
    )
    assert differences(model, [*spaced_texts(2000), *texts(0, 500, ["none"])]) == []


def test_a_class_does_not_bring_the_spaces_back():
    model = sentencepiece_model(normalization_rule_name="identity")
    assert differences(model, spaced_texts(500), tokenizer_class="LlamaTokenizer") == []


@pytest.mark.parametrize("drops_spaces", [True, False], ids=["drops spaces", "keeps spaces"])
@pytest.mark.parametrize("adds_prefix", [True, False], ids=["prefix", "no prefix"])
def test_no_space_comes_or_goes_beside_a_user_defined_piece(drops_spaces, adds_prefix):
    pieces = ["\n", "<sep>", "<sep>>", "7", "▁▁", "▁▁▁▁", "▁of", "th"]
    model = sentencepiece_model(
        normalization_rule_name="identity",
        remove_extra_whitespaces=drops_spaces,
        add_dummy_prefix=adds_prefix,
        user_defined_symbols=pieces,
    )
    some_texts = [*spaced_texts(2000, [*pieces, "of", ">"]), *texts(0, 300, pieces)]
    assert differences(model, some_texts) == []
    reader = CReader(pipelines.file_of(load_for_command("source", {"tokenizer.model": model})))
    assert reader.decode(reader.encode("a<sep> of the\n7")) == b"a<sep> of the\n7"


def test_a_piece_that_the_configuration_names_is_found_first_as_in_transformers():
    model = sentencepiece_model(normalization_rule_name="identity", user_defined_symbols="<sep>")
    added = {"3": {"content": "<sep>", "normalized": False}}
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "added_tokens_decoder": added}
    files = {"tokenizer.model": model, "tokenizer_config.json": json.dumps(config).encode()}
    reader = CReader(pipelines.file_of(load_for_command("source", files)))
    theirs = SentencePieceProcessor(model_proto=model)
    assert reader.encode("a<sep>the") == [*theirs.encode("a"), 3, *theirs.encode("the")]
