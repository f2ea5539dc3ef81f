"""Roots with no BPE table to make: a tokenizer of another kind, one that is missing, or none wanted."""

import json

import pytest
from tokenizers import Tokenizer, models

from shardfeed.daemon.cli.decoders import decoder_of_root
from shardfeed.daemon.cli.inspection.files import describe
from shardfeed.daemon.problems import InputError
from shardfeed.protocol.errors import NotReadyError, RejectedInputError
from tests.support import tokenizers
from tests.support.building import mentions
from tests.support.daemon import shardfeed, until
from tests.support.in_process import Jobs

OUTPUTS = "tokenizer.bpe.bin", "tokenizer.enc.bin"


def wordpiece():
    return Tokenizer(models.WordPiece({"[UNK]": 0, "one": 1, "two": 2}, unk_token="[UNK]"))


def with_no_type():
    """BERT's own file is from before tokenizers wrote a model's type."""
    saved = json.loads(wordpiece().to_str())
    del saved["model"]["type"]
    return json.dumps(saved).encode()


def of_class(name):
    return {"tokenizer_config.json": json.dumps({"tokenizer_class": name}).encode()}


WORDS = {"vocab.txt": b"[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\none\ntwo\n"}
OTHER_KINDS = {
    "tokenizer.json": (lambda: {"tokenizer.json": wordpiece().to_str().encode()}, "WordPiece"),
    "no type": (lambda: {"tokenizer.json": with_no_type()}, "WordPiece"),
    "vocab.txt": (lambda: WORDS, "WordPiece"),
    "vocab.txt and a class": (lambda: WORDS | of_class("BertTokenizer"), "WordPiece"),
    "SentencePiece": (
        lambda: {"a.model": tokenizers.sentencepiece_model(model_type="unigram")},
        "Unigram",
    ),
    "bytes": (lambda: of_class("ByT5Tokenizer"), "ByT5Tokenizer"),
}


def refusals(jobs, error):
    """What a fetch of each output says."""
    for name in OUTPUTS:
        with pytest.raises(error) as caught:
            jobs.service.locate_output(name, None)
        yield str(caught.value)


def contents(root):
    return [(root / name).read_bytes() for name in OUTPUTS]


@pytest.mark.slow
@pytest.mark.parametrize("form", OTHER_KINDS)
def test_another_kind_is_no_fault(root, form):
    make_files, kind = OTHER_KINDS[form]
    for name, data in make_files().items():
        root.land(f"tokenizer/{name}", data)
    with Jobs(root) as jobs:
        jobs.run()
        assert (jobs.versions, jobs.scheduler.health.count("error")) == ({}, 0)
        assert jobs.scheduler.runners["bpe"].job.failures == 0
        for said in (jobs.problems, *refusals(jobs, RejectedInputError)):
            assert mentions(said, "tokenizer", kind, "not BPE", "bpe.source")


@pytest.mark.slow
def test_an_earlier_table_stays_and_a_bpe_tokenizer_ends_the_warning(root):
    tokenizers.save(root, tokenizers.byte_level())
    with Jobs(root) as jobs:
        jobs.run()
        versions, before = jobs.versions, contents(root)
        tokenizers.save(root, wordpiece())
        jobs.scan().run()
    with Jobs(root) as jobs:
        jobs.run()
        assert (jobs.versions, contents(root)) == (versions, before)
        assert jobs.scheduler.health.count("error") == 0
        assert mentions(jobs.problems, "WordPiece, not BPE", "earlier tokenizer stay")
        tokenizers.save(root, tokenizers.byte_level())
        jobs.scan().run()
        assert jobs.problems == ""


def test_another_kind_still_decodes_and_is_described(root):
    tokenizers.save(root, wordpiece())
    assert decoder_of_root(root.path).text_of([1, 2, 9]) == "one two<id 9>"
    model = root.land("a.model", tokenizers.sentencepiece_model(model_type="unigram"))
    assert mentions("\n".join(describe(model, None, None)), "Unigram model, not BPE")


@pytest.mark.slow
def test_turned_off_and_on_again(root):
    tokenizers.save(root, tokenizers.byte_level())
    with Jobs(root) as jobs:
        jobs.run()
        versions, before = jobs.versions, contents(root)
        root.configure(bpe={"source": False}).land("tokenizer/tokenizer.json", b"{")
        jobs.reload().run()
        assert (jobs.versions, jobs.problems, contents(root)) == ({}, "", before)
        for said in refusals(jobs, RejectedInputError):
            assert mentions(said, "bpe.source", "false")
        with pytest.raises(InputError, match=r"bpe\.source: it is false"):
            decoder_of_root(root.path)

        tokenizers.save(root.configure(bpe={"source": "tokenizer"}), tokenizers.byte_level())
        jobs.reload().run()
        assert (jobs.versions, jobs.problems) == (versions, "")


@pytest.mark.parametrize("source", ["tokeniser", "tokeniser.json"])
def test_a_source_that_was_set_and_is_missing_is_named(root, source):
    with Jobs(root) as jobs:
        jobs.run()
        assert jobs.problems == ""  # nobody has asked for a table
        root.configure(bpe={"source": source})
        jobs.reload().run()
        assert mentions(jobs.problems, source, "bpe.source", "does not exist")
        assert mentions(next(refusals(jobs, NotReadyError)), source, "does not exist")


@pytest.mark.slow
def test_status_is_healthy_with_the_job_turned_off_and_with_another_kind(root, serve):
    tokenizers.save(root.configure(bpe={"source": False}), tokenizers.byte_level())
    daemon = serve(root)
    status = daemon.status()
    assert (status["problems"], status["jobs"].keys() & {"bpe", "encoder"}) == ([], set())
    assert [name for name in OUTPUTS if (root / name).exists()] == []

    tokenizers.save(root.configure(bpe={"source": "tokenizer"}), wordpiece())
    daemon.reload()
    until(lambda: "not BPE" in daemon.problems())
    daemon.settle()
    status = daemon.status()
    assert (status["healthy"], status["jobs"].keys() & {"bpe", "encoder"}) == (True, set())
    result = shardfeed("status", root)
    assert (result.returncode, mentions(result.stderr, "WordPiece, not BPE")) == (0, True)
