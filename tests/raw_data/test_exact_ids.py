"""Shards have the ids that the real tokenizers give, with the fast encoder and without it."""

import sys

import numpy as np
import pytest

from shardfeed.daemon.jobs.tokenizer import encoding, root_tokenizer
from tests.support import real_text
from tests.support.raw_files import TEXTS, documents_in, jsonl, of_texts, with_hubs_tokenizer
from tests.support.root import SEP

pytestmark = pytest.mark.slow
REAL = [*real_text.texts("prose")[:20], *real_text.texts("modules")[:5], *TEXTS, "  a\u0301\t🙂 "]


@pytest.mark.parametrize(
    ("name", "is_fast"),
    [
        ("openai-community/gpt2", True),
        ("openai-community/gpt2", False),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", True),
        ("google-bert/bert-base-uncased", True),
        ("google-t5/t5-small", True),
    ],
)
def test_the_ids_are_those_of_the_real_tokenizer(root, refresh, monkeypatch, name, is_fast):
    if not is_fast:
        monkeypatch.setitem(sys.modules, "gigatoken", None)
    tokenizer = with_hubs_tokenizer(root, name)
    end = tokenizer.sep_token_id or tokenizer.eos_token_id
    spelling = f"a {tokenizer.convert_ids_to_tokens(end)} b"
    root.configure(shards={"separator": end}).land(
        "text/a.jsonl", jsonl(of_texts([*REAL, spelling]))
    )
    assert refresh() == ""
    *made, spelt = documents_in(root, "a.jsonl")
    assert made == [[*ids, end] for ids in tokenizer(REAL, add_special_tokens=False)["input_ids"]]
    assert spelt.count(end) == 1


def test_tokenizers_does_the_whole_file_if_the_fast_encoder_differs(
    root, encode, refresh, monkeypatch
):
    pytest.importorskip("gigatoken")
    real, sizes = encoding._encode_fast, []

    def wrong_on_the_file(fast, texts):
        sizes.append(len(texts))
        ids, lengths = real(fast, texts)
        return encoding.Encoded(ids + (TEXTS[0] in texts), lengths)

    root.land("text/a.jsonl", jsonl(of_texts(TEXTS[1:])))
    monkeypatch.setattr(encoding, "_encode_fast", wrong_on_the_file)
    monkeypatch.setattr(root_tokenizer, "_last_loaded", {})
    refresh()
    assert len(TEXTS) - 1 in sizes
    root.land("text/b.jsonl", jsonl(of_texts()))
    refresh()
    assert documents_in(root, "b.jsonl") == [[*encode(text), SEP] for text in TEXTS]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
def test_megatrons_own_reader_opens_the_shard(root, encode, refresh, dtype):
    megatron = pytest.importorskip("megatron.core.datasets.indexed_dataset")
    root.configure(shards={"dtype": dtype}).land("text/a.jsonl", jsonl(of_texts()))
    refresh()
    dataset = megatron.IndexedDataset(str(root / "tokenized/a.jsonl"))
    assert [dataset[at].tolist() for at in range(len(dataset))] == [
        [*encode(one), SEP] for one in TEXTS
    ]
    assert np.array_equal(dataset.document_indices, range(len(TEXTS) + 1))
