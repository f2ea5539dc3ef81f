"""What an export makes of each form that a tokenizer is saved in."""

import json
from dataclasses import replace

import pytest
from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2
from tokenizers import Tokenizer, models

from shardfeed.daemon.config.schema import Bpe
from shardfeed.daemon.jobs.bpe.export import ExportSettings, export_table
from shardfeed.daemon.jobs.bpe.table import BpeTable
from shardfeed.daemon.jobs.tokenizer.loader import load_tokenizer
from shardfeed.daemon.problems import InputError
from shardfeed.daemon.store.objects import Store
from shardfeed.daemon.workers.heartbeat import Progress
from tests.support import tokenizers
from tests.support.tokenizers import sentencepiece_model

pytestmark = pytest.mark.slow

LLAMA = {
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "allow_whitespace_only_pieces": True,
    "split_digits": True,
    "vocab_size": 700,
}
GEMMA = LLAMA | {
    "add_dummy_prefix": False,
    "user_defined_symbols": ["the", *("▁" * length for length in range(2, 80))],
}
TEXTS = [*tokenizers.prose()[::5], "  two  spaces ", "naïve 世界 ﬁ 🙂", "a\tb\nc"]


def described(name, **more):
    return {"tokenizer_config.json": json.dumps({"tokenizer_class": name, **more}).encode()}


@pytest.fixture
def export(tmp_path_factory):
    """Gives the result and the table for a folder of these files."""
    store = Store(tmp_path_factory.mktemp("state"))

    def run(files, entries="text", before=None, special_tokens=("<THINK>",)):
        folder = tmp_path_factory.mktemp("tokenizer")
        for name, data in files.items():
            (folder / name).write_bytes(data)
        settings = ExportSettings("tokenizer", tuple(special_tokens), entries)
        result = export_table(Progress(), store, settings, folder, {}, before)
        return result, BpeTable.unpack(store.read(result.key))

    return run


def with_scores_reversed(data):
    """Llama's scores do not follow its ids either."""
    model = sentencepiece_model_pb2.ModelProto.FromString(data)
    for piece in model.pieces:
        piece.score = -piece.score
    return model.SerializeToString()


MODELS = {
    "default": sentencepiece_model,
    "Llama's": lambda: sentencepiece_model(**LLAMA),
    "Gemma's": lambda: sentencepiece_model(**GEMMA),
    "suffix": lambda: sentencepiece_model(treat_whitespace_as_suffix=True),
    "scores reversed": lambda: with_scores_reversed(sentencepiece_model()),
}


@pytest.mark.parametrize("kind", MODELS)
def test_a_sentencepiece_model_gives_sentencepieces_ids(tmp_path, kind):
    data = MODELS[kind]()
    ours = load_tokenizer("source", {"tokenizer.model": data}, tmp_path, ()).pipeline
    theirs = SentencePieceProcessor(model_proto=data)
    assert [ours.ids_of(text) for text in TEXTS] == theirs.encode(TEXTS)


@pytest.mark.parametrize("entries", ["text", "bytes"])
@pytest.mark.parametrize(
    "config",
    [
        described("LlamaTokenizer"),
        described("LlamaTokenizer", add_prefix_space=True, legacy=False),
        described("PreTrainedTokenizerFast"),
    ],
    ids=["Llama", "Llama with a prefix", "plain"],
)
def test_a_sentencepiece_table_is_the_same_under_each_class(export, config, entries):
    data = with_scores_reversed(sentencepiece_model(**LLAMA))
    result, table = export({"tokenizer.model": data} | config, entries)
    assert table == export({"any name.model": data}, entries)[1]
    assert [one.cause for one in result.warnings] == ["its model has byte_fallback on"]
    theirs = SentencePieceProcessor(model_proto=data)
    assert (result.tokens, result.end_of_text) == (701, theirs.eos_id())
    the = table.entries[theirs.piece_to_id("▁the")]
    assert the == {"text": "▁the".encode(), "bytes": b" the"}[entries]


def test_the_configuration_renames_a_spare_piece_and_adds_a_token(export):
    added = {"3": {"content": "<|user|>", "special": True}, "400": {"content": "<|tool|>"}}
    files = {"tokenizer.model": sentencepiece_model(control_symbols="<spare>")}
    _, table = export(files | described("LlamaTokenizer", added_tokens_decoder=added))
    assert (table.entries[3], table.entries[400:]) == (b"<|user|>", [b"<|tool|>", b"<THINK>"])


def test_tokenizer_json_wins_over_a_sentencepiece_model(export):
    files = {"tokenizer.json": tokenizers.byte_level().to_str().encode()}
    assert export(files | {"tokenizer.model": sentencepiece_model()})[1] == export(files)[1]


def test_a_damaged_sentencepiece_model_is_refused(export):
    data = sentencepiece_model(normalization_rule_name="identity")
    model = sentencepiece_model_pb2.ModelProto.FromString(data)
    model.ClearField("normalizer_spec")
    pointer = b"version https://git-lfs.github.com/spec/v1\n"
    not_text = data.replace("▁the".encode(), b"\xff\xff\xffthe")
    for damaged in (b"", data[:1001], model.SerializeToString(), pointer, not_text):
        with pytest.raises(InputError, match="SentencePiece model is cut short or damaged"):
            export({"tokenizer.model": damaged} | described("LlamaTokenizer"))


def test_a_class_does_not_pass_unigram_off_as_bpe(export):
    saved = Tokenizer(models.Unigram([(piece, -1.0) for piece in ["<unk>", *"abcdefgh", "ab"]], 0))
    for files in (
        {"tokenizer.json": saved.to_str().encode()},
        {"tokenizer.model": sentencepiece_model(model_type="unigram")},
    ):
        with pytest.raises(InputError, match=r"Unigram( model)?, not BPE"):
            export(files | described("LlamaTokenizer"))


@pytest.mark.parametrize("name", ["PreTrainedTokenizerFast", "GPT2Tokenizer", "LlamaTokenizer"])
@pytest.mark.parametrize(
    "options",
    [{}, {"ignore_merges": True}, {"byte_fallback": True}, {"end_of_word_suffix": "</w>"}],
    ids=str,
)
def test_warnings_about_options_do_not_depend_on_the_class(export, name, options):
    saved = json.loads(tokenizers.byte_level().to_str())
    saved["model"] |= options
    result, _ = export({"tokenizer.json": json.dumps(saved).encode()} | described(name))
    assert [one.cause for one in result.warnings] == [f"its model has {one} on" for one in options]


@pytest.mark.parametrize(
    ("added", "eos", "expected"),
    [
        (["<|im_end|>", "<|endoftext|>"], "<|im_end|>", "<|endoftext|>"),
        (["</s>", "<stop>"], "<stop>", "<stop>"),
        (["</s>"], None, "</s>"),
        ([], None, "<eos>"),
    ],
)
def test_the_likely_end_of_text(export, added, eos, expected):
    saved = Tokenizer(models.BPE({"a": 0, "b": 1, "<eos>": 2, "ab": 3}, [("a", "b")]))
    saved.add_special_tokens(added)
    config = described("PreTrainedTokenizerFast", eos_token=eos)
    result, _ = export({"tokenizer.json": saved.to_str().encode()} | config)
    assert result.end_of_text == saved.token_to_id(expected)


def test_an_older_export_of_the_same_files_is_completed_and_keeps_its_warning(export):
    first, _ = export({"tokenizer.json": tokenizers.byte_level("other").to_str().encode()})
    files = {"tokenizer.json": tokenizers.byte_level().to_str().encode()}
    second, _ = export(files, before=first)
    assert ["renumbered" in one.cause for one in second.warnings] == [True]
    assert export(files, before=replace(second, end_of_text=None, revision=0))[0] == second


def test_no_token_is_added_by_default_and_to_stop_adding_one_renumbers_nothing(export):
    saved = tokenizers.byte_level()
    files = {"tokenizer.json": saved.to_str().encode()}
    result, table = export(files, before=export(files)[0], special_tokens=Bpe().special_tokens)
    assert (len(table.entries), result.warnings) == (saved.get_vocab_size(), ())


def test_the_bytes_of_a_byte_level_tokenizer_do_not_depend_on_the_class(export):
    saved = tokenizers.byte_level()
    files = {"tokenizer.json": saved.to_str().encode()} | described("GemmaTokenizer")
    assert export(files, "bytes")[1].entries[saved.token_to_id("Ġworld")] == b" world"
