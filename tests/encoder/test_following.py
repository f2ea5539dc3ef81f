"""The encoder file follows tokenizer.json, whatever a `tokenizer_class` does to its pipeline."""

import json
from dataclasses import replace

import pytest
from tokenizers import AddedToken, Tokenizer, normalizers, pre_tokenizers

from shardfeed.daemon.jobs.bpe import export as table_export
from shardfeed.daemon.jobs.bpe import job as table_job
from shardfeed.daemon.jobs.encoder import export as encoder_export
from shardfeed.daemon.jobs.encoder import job as encoder_job
from shardfeed.daemon.jobs.tokenizer.loader import load_for_command
from shardfeed.daemon.jobs.tokenizer.pipeline import STEP_ROLES, Pipeline
from tests.encoder import pipelines
from tests.encoder.agreement import mismatches
from tests.support import tokenizers
from tests.support.building import mentions
from tests.support.c_reader import CReader
from tests.support.in_process import Jobs

pytestmark = pytest.mark.slow

TABLE, ENCODER = "tokenizer.bpe.bin", "tokenizer.enc.bin"


def splitting_digits():
    """GPT-2's class drops `Digits`, as it does from SmolLM2."""
    tokenizer = tokenizers.byte_level("12 12 12")
    digits = pre_tokenizers.Digits(individual_digits=True)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([digits, tokenizer.pre_tokenizer])
    return tokenizer


def files_of(tokenizer, name, **more):
    described = json.dumps({"tokenizer_class": name, **more})
    return {
        "tokenizer.json": tokenizer.to_str().encode(),
        "tokenizer_config.json": described.encode(),
    }


def land(root, files):
    for name, data in files.items():
        root.land(f"tokenizer/{name}", data)


def reader_of(files, *special_tokens):
    return CReader(pipelines.file_of(load_for_command("source", files, special_tokens)))


@pytest.mark.parametrize(
    ("name", "tokenizer_class"),
    [
        ("deepseek-3", "GemmaTokenizer"),
        ("llama-3", "GPT2Tokenizer"),
        ("llama-2", "LlamaTokenizer"),
        ("prefix-space", "GPTNeoXTokenizer"),
        ("falcon", "Qwen2Tokenizer"),
    ],
)
def test_no_class_changes_the_ids_or_the_text(name, tokenizer_class):
    saved = Tokenizer.from_buffer(pipelines.files_of(name)["tokenizer.json"])
    reader = reader_of(files_of(saved, tokenizer_class))
    assert list(mismatches(reader, saved, 2, 300)) == []


def test_the_configuration_adds_its_tokens_to_those_of_the_file():
    saved = splitting_digits()
    first = saved.get_vocab_size()
    added = {str(first): {"content": "<turn>", "special": True, "lstrip": True}}
    files = files_of(saved, "GPT2Tokenizer", added_tokens_decoder=added, eos_token="<turn>")
    reader = reader_of(files)
    saved.add_special_tokens([AddedToken("<turn>", lstrip=True)])
    text = "12 <turn>12<sep>"
    assert (reader.encode(text), reader.eos) == (saved.encode(text).ids, first)


def test_a_token_that_only_the_class_adds_stays_text_unless_others_come_after_it():
    saved, text = tokenizers.byte_level(), "hello<|endoftext|>"
    files = files_of(saved, "GPT2Tokenizer")
    assert reader_of(files).encode(text) == saved.encode(text).ids
    of_the_table = load_for_command("source", files, ("<THINK>",)).backend
    assert of_the_table.token_to_id("<|endoftext|>") == saved.get_vocab_size()
    assert reader_of(files, "<THINK>").encode("<THINK>") == [saved.get_vocab_size() + 1]


def test_a_change_that_alters_no_id_gets_no_warning():
    saved = tokenizers.byte_level()
    saved.add_special_tokens(["<|endoftext|>"])
    saved.normalizer = normalizers.Replace("a", "a")
    assert load_for_command("source", files_of(saved, "GPT2Tokenizer")).pipeline.alteration == ""


def test_the_warning_and_both_its_remedies(root):
    from transformers import AutoTokenizer

    def encoded():
        return CReader((root / ENCODER).read_bytes()).encode("12")

    pipelines.require_a_class_that_alters()
    saved = splitting_digits()
    land(root, files_of(saved, "GPT2Tokenizer"))
    theirs = AutoTokenizer.from_pretrained(root / "tokenizer")
    assert theirs.encode("12") != saved.encode("12").ids
    with Jobs(root) as jobs:
        jobs.run()
        assert encoded() == saved.encode("12").ids
        assert mentions(jobs.problems, "other ids for '12'", "Digits + ByteLevel becomes ByteLevel")

        land(root, files_of(saved, "PreTrainedTokenizerFast"))
        jobs.scan().run()
        assert jobs.problems == ""
        assert encoded() == AutoTokenizer.from_pretrained(root / "tokenizer").encode("12")

        theirs.save_pretrained(root / "theirs")
        root.configure(bpe={"source": "theirs"})
        jobs.reload().run()
        assert (encoded(), jobs.problems) == (theirs.encode("12"), "")


def build_as_the_first_release(root, monkeypatch, saved, loaded):
    """It compiled the pipeline of the class, `loaded`, and stored the file's steps beside it."""
    description = json.loads(saved.to_str())
    steps = {key: description[key] for key in STEP_ROLES}
    steps["model"] = description["model"] | {"vocab": {}, "merges": []}
    real_load = table_export.load_tokenizer

    def load(*arguments):
        now = real_load(*arguments)
        plain = json.loads(Pipeline.of(loaded, bos=now.pipeline.bos, eos=now.pipeline.eos).pack())
        del plain["alteration"]
        stored = json.dumps(plain | {"saved": steps}).encode()
        return replace(now, pipeline=Pipeline(**plain, stored=stored))

    def unpack(data):
        plain = json.loads(data)
        del plain["saved"]
        return Pipeline(**plain, stored=data)

    with monkeypatch.context() as patch:
        for module in table_export, table_job, encoder_export, encoder_job:
            patch.setattr(module, "REVISION", 2)
        patch.setattr(table_export, "load_tokenizer", load)
        patch.setattr(Pipeline, "unpack", unpack)
        with Jobs(root) as jobs:
            jobs.run()
            return jobs.versions


@pytest.mark.parametrize("is_gone", [False, True], ids=["tokenizer in place", "tokenizer gone"])
def test_an_upgrade_corrects_the_file_of_an_altered_pipeline(root, monkeypatch, is_gone):
    saved = splitting_digits()
    land(
        root,
        files_of(saved, "GPT2Tokenizer", unk_token="<unk>", bos_token="<bos>", eos_token="<eos>"),
    )
    before = build_as_the_first_release(root, monkeypatch, saved, tokenizers.byte_level("12 12 12"))
    assert len(CReader((root / ENCODER).read_bytes()).encode("12")) == 1
    if is_gone:
        (root / "tokenizer").rename(root / "away")
    with Jobs(root) as jobs:
        jobs.run(until="export_encoder")
        assert ENCODER not in jobs.versions
        jobs.run()
        assert jobs.versions[TABLE] == before[TABLE]
        assert CReader((root / ENCODER).read_bytes()).encode("12") == saved.encode("12").ids


def test_an_upgrade_leaves_a_right_file_as_it_is(root, monkeypatch):
    saved = tokenizers.save(root, splitting_digits())
    before = build_as_the_first_release(root, monkeypatch, saved, saved)
    with Jobs(root) as jobs:
        assert jobs.run(until="export_table")
        jobs.run()
        assert (jobs.versions, jobs.problems) == (before, "")
