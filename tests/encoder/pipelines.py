"""The tokenizers that the encoder file must hold, loaded as the table's export loads them.

Those that the hub gives without a licence to accept are real. The others are small, and trained
here with the pipeline of their namesakes.
"""

import functools
import json
import tempfile
from pathlib import Path

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, trainers
from tokenizers import pre_tokenizers as pre

from shardfeed.daemon.jobs.encoder.compiler import compile_encoder
from shardfeed.daemon.jobs.tokenizer.loader import load_tokenizer
from shardfeed.daemon.jobs.tokenizer.source import download, read_files
from tests.encoder.texts import training_texts
from tests.support.tokenizers import require_hub, sentencepiece_model

REAL = {
    "gpt-neox": "EleutherAI/pythia-70m",
    "modernbert": "answerdotai/ModernBERT-base",
    "gpt-2": "openai-community/gpt2",
    "roberta": "FacebookAI/roberta-base",
    "whisper": "openai/whisper-tiny",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
MARK = "▁"
FALLBACKS = [f"<0x{byte:02X}>" for byte in range(256)]
LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN = LLAMA_3.replace("{1,3}", "")
DEEPSEEK_3 = [
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
]
DEEPSEEK_2 = [
    "[\r\n]",
    "\\s?[A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u0400-\u0481\U00010400-\U0001044f]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
]


def splits(*patterns):
    return [pre.Split(Regex(pattern), "isolated") for pattern in patterns]


def to_bytes(**options):
    return pre.ByteLevel(**{"add_prefix_space": False, "use_regex": False, **options})


def trained(steps, normalizer=None, decoder=None, alphabet=(), first=(), unmerged=(), **options):
    """Train a small tokenizer with these pre-tokenizers.

    `first` and `unmerged` are tokens that no merge makes, at the start and at the end of the vocabulary.
    """
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre.Sequence([*steps])
    trainer = trainers.BpeTrainer(
        vocab_size=2500,
        initial_alphabet=list(alphabet),
        limit_alphabet=400,
        max_token_length=24,
        show_progress=False,
    )
    tokenizer.train_from_iterator(training_texts(), trainer)
    model = json.loads(tokenizer.to_str())["model"]
    tokens = dict.fromkeys([*first, *model["vocab"], *unmerged])
    vocabulary = {token: id_ for id_, token in enumerate(tokens)}
    tokenizer.model = models.BPE(vocabulary, [*map(tuple, model["merges"])], **options)
    tokenizer.decoder = decoder
    tokenizer.add_special_tokens(["<s>", "</s>", "<|im_start|>"])
    return tokenizer


def byte_level(*steps, **more):
    return trained(steps, decoder=decoders.ByteLevel(), alphabet=pre.ByteLevel.alphabet(), **more)


def with_fallback(steps, normalizer, strip):
    decoding = [decoders.Replace(MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
    return trained(
        steps,
        normalizer,
        decoders.Sequence(decoding + [decoders.Strip(" ", left=1)] * strip),
        first=["<unk>", "<s>", "</s>", *FALLBACKS],
        unk_token="<unk>",
        fuse_unk=True,
        byte_fallback=True,
    )


def llama_2():
    normalizer = normalizers.Sequence([normalizers.Prepend(MARK), normalizers.Replace(" ", MARK)])
    tokenizer = with_fallback([], normalizer, strip=True)
    tokenizer.add_tokens([AddedToken("<fim>", normalized=True)])
    return tokenizer


def gemma():
    steps = [pre.Split(" ", "merged_with_previous")]
    tokenizer = with_fallback(steps, normalizers.Replace(" ", MARK), strip=False)
    runs = [char * length for char in (MARK, "\n") for length in range(2, 32)]
    tokenizer.add_tokens([AddedToken(run, normalized=False) for run in runs])
    return tokenizer


def with_unknowns():
    """Return a tokenizer in which some characters have no token, and only some bytes have one."""
    tokenizer = trained(
        [pre.Metaspace(prepend_scheme="always", split=True)],
        normalizers.NFKC(),
        decoders.Metaspace(),
        first=["<unk>", *FALLBACKS[0x80:0xD8]],
        unk_token="<unk>",
        byte_fallback=True,
    )
    tokenizer.add_tokens(
        [
            AddedToken("the", single_word=True),
            AddedToken("<left>", lstrip=True, normalized=False),
            AddedToken("<right>", rstrip=True, normalized=False),
            AddedToken("<both>", lstrip=True, rstrip=True),
            AddedToken("\t\t", normalized=False),
            AddedToken("\u00a7", normalized=False),
        ]
    )
    return tokenizer


TRAINED = {
    "llama-3": lambda: byte_level(
        *splits(LLAMA_3), to_bytes(), unmerged=["Ġzebra", "qq", "Ġqq"], ignore_merges=True
    ),
    "qwen": lambda: byte_level(
        *splits(QWEN), to_bytes(), unmerged=["Ġzebra", "qq"], normalizer=normalizers.NFC()
    ),
    "deepseek-2": lambda: byte_level(*splits(*DEEPSEEK_2), pre.Digits(True), to_bytes()),
    "deepseek-3": lambda: byte_level(*splits(*DEEPSEEK_3), to_bytes()),
    "falcon": lambda: byte_level(
        pre.Punctuation("contiguous"),
        to_bytes(use_regex=True),
        pre.Digits(False),
        *splits("[0-9][0-9][0-9]"),
    ),
    "prefix-space": lambda: byte_level(
        pre.Digits(True), to_bytes(use_regex=True, add_prefix_space=True)
    ),
    "llama-2": llama_2,
    "metaspace": lambda: with_fallback(
        [pre.Metaspace(prepend_scheme="first", split=False)], None, strip=True
    ),
    "gemma": gemma,
    "unknowns": with_unknowns,
}
NAMES = [*REAL, *TRAINED, "sentencepiece"]


@functools.cache
def files_of(name):
    if name in TRAINED:
        return {"tokenizer.json": TRAINED[name]().to_str().encode()}
    if name == "sentencepiece":
        model = sentencepiece_model(
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            allow_whitespace_only_pieces=True,
            vocab_size=1200,
        )
        described = {"tokenizer_class": "LlamaTokenizer"}
        return {"tokenizer.model": model, "tokenizer_config.json": json.dumps(described).encode()}
    require_hub(REAL[name])
    return read_files(download(name, REAL[name]))


def load(name, files, scratch):
    return load_tokenizer(name, files, Path(scratch), ("<THINK>", "<HALT>"))


def file_of(loaded):
    return compile_encoder(loaded.pipeline).pack()


@functools.cache
def loaded(name):
    with tempfile.TemporaryDirectory() as scratch:
        return load(name, files_of(name), scratch)


@functools.cache
def encoder_file(name):
    return file_of(loaded(name))


def require_a_class_that_alters():
    import transformers

    if transformers.__version__.startswith("4."):
        pytest.skip("this release of transformers leaves the pipeline alone")
