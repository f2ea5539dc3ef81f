"""Small real tokenizers, and the hub's."""

import io
import pydoc_data.topics

import pytest
import sentencepiece
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

SPECIAL = ["<pad>", "<eos>", "<bos>", "<unk>", "<sep>"]
TEXT = "hello world, the quick brown fox ## jumps #over the lazy dog; naïve 世界"


def byte_level(text=TEXT):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([text], trainer)
    return tokenizer


def prose():
    """Return lines of real text, from Python's own help."""
    topics = pydoc_data.topics.topics
    return [line for name in sorted(topics)[:20] for line in topics[name].splitlines() if line]


def sentencepiece_model(**options):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(prose()),
        model_writer=(model := io.BytesIO()),
        **{"model_type": "bpe", "vocab_size": 400, "num_threads": 1, "minloglevel": 2, **options},
    )
    return model.getvalue()


def save(root, tokenizer):
    root.land("tokenizer/tokenizer.json", tokenizer.to_str().encode())
    return tokenizer


def require_hub(name):
    """Skip the test unless this repository's tokenizer can be downloaded, or is cached."""
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(name, "tokenizer.json", etag_timeout=10)
    except Exception as failure:
        pytest.skip(f"{name} cannot be downloaded from the hub: {type(failure).__name__}")
