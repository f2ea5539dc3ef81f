"""Steps and options beyond those of the well-known tokenizers: each is exact, or refused by name."""

import functools
import itertools
import json
import random

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers
from tokenizers import pre_tokenizers as pre

from shardfeed.daemon.jobs.encoder.compiler import compile_encoder
from shardfeed.daemon.jobs.encoder.layout import CannotHoldError
from shardfeed.daemon.jobs.tokenizer.pipeline import Pipeline
from tests.encoder.agreement import PythonReader, agrees
from tests.support.c_reader import CReader, ReaderError

ALPHABET = "abcA \né"
BEHAVIORS = "isolated", "removed", "contiguous", "merged_with_previous", "merged_with_next"


@functools.cache
def short_texts(alphabet=ALPHABET):
    rng = random.Random(0)
    return ["".join(rng.choices(alphabet, k=rng.randint(1, 9))) for _ in range(300)]


def tokenizer_with(*steps, normalizer=None, decoder=None, added=(), more=(), merges=(), **options):
    """Any two characters merge, so a cut in the wrong place changes the ids."""
    pairs = [*merges, *itertools.product(ALPHABET, repeat=2)]
    tokens = dict.fromkeys([*ALPHABET, *more, *map("".join, pairs)])
    tokenizer = Tokenizer(
        models.BPE({token: id_ for id_, token in enumerate(tokens)}, pairs, **options)
    )
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre.Sequence([*steps])
    tokenizer.decoder = decoder
    tokenizer.add_tokens([*added])
    return tokenizer


def file_of(tokenizer):
    return compile_encoder(Pipeline.of(tokenizer)).pack()


def misread(tokenizer, alphabet=ALPHABET, readers=(CReader, PythonReader)):
    """Return the short texts on which one of the readers disagrees with the tokenizer."""
    data = file_of(tokenizer)
    return [
        (type(reader).__name__, text)
        for reader in [kind(data) for kind in readers]
        for text in short_texts(alphabet)
        if not agrees(reader, tokenizer, text)
    ]


@pytest.fixture(params=[PythonReader, pytest.param(CReader, marks=pytest.mark.slow)])
def reader(request):
    """Each reader's class in turn. The C reader must be compiled, so only the other is quick."""
    return request.param


@pytest.fixture
def wrong_texts(reader):
    return functools.partial(misread, readers=[reader])


def splitting(pattern):
    return tokenizer_with(pre.Split(Regex(pattern), "removed", invert=True))


@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize("behavior", BEHAVIORS)
def test_each_behavior_of_split(wrong_texts, behavior, invert):
    assert wrong_texts(tokenizer_with(pre.Split(Regex("a|bc| "), behavior, invert))) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "pattern",
    [
        "a|ab|abc",
        "(?:a|ab)(?:c|bc)",
        "a+?b*?c?",
        "[ab]{2}|c{2,}|[ \n]{1,2}",
        "[ab]++b|a?+a| *+\n",
        "[ab]+(?=c)|.(?!a)",
        r"\s+$|a\z",
        "(?i:ab|[ac])",
        r"[^a[\s]]+|\x61\u0062",
        "a*b|a",
    ],
    ids=ascii,
)
def test_a_pattern_matches_as_in_the_library(pattern):
    assert misread(splitting(pattern)) == []


@pytest.mark.slow
@pytest.mark.parametrize("inner", ["+", "+?", "{1,2}"])
def test_a_repeat_of_a_repeat(inner):
    """Oniguruma rewrites these as it parses them."""
    for outer, after in itertools.product(["?", "*", "+", "??", "*?", "+?", "{2}"], ["", "b"]):
        source = f"[bc](?:[ab]{inner}){outer}{after}"
        assert misread(splitting(source), "abc") == [], source


@pytest.mark.slow
def test_random_patterns_match_as_in_the_library():
    rng = random.Random(0)

    def atom(depth):
        repeat = rng.choice(["", "", "", "+", "*", "?", "+?", "{1,2}"])
        if depth and rng.random() < 0.3:
            return f"(?:{pattern(depth - 1)}){repeat}"
        return rng.choice(["a", "b", "c", " ", "[ab]", r"\S"]) + repeat

    def pattern(depth):
        def option():
            atoms = [atom(depth) for _ in range(rng.randint(0, 2))]
            atoms.insert(rng.randint(0, len(atoms)), rng.choice(["a", "b", "[ab]", r"\S"]))
            return "".join(atoms) + rng.choice(["", "", "", "(?!a)", "(?= )", "$"])

        return "|".join(option() for _ in range(rng.randint(1, 2)))

    for source in (pattern(1) for _ in range(25)):
        assert misread(splitting(source)) == [], source


@pytest.mark.parametrize(
    "normalizer",
    [
        normalizers.Replace("ab", ""),
        normalizers.Replace(Regex(" +"), "é\n"),
        normalizers.Sequence([normalizers.Prepend("ab"), normalizers.Prepend("c")]),
        normalizers.Sequence([]),
    ],
    ids=["to nothing", "a pattern", "twice", "empty"],
)
def test_other_normalizers(wrong_texts, normalizer):
    added = [AddedToken("cc", normalized=False), AddedToken("A b", normalized=True)]
    assert wrong_texts(tokenizer_with(normalizer=normalizer, added=added)) == []


@pytest.mark.parametrize("scheme", ["always", "first", "never"])
@pytest.mark.parametrize("split", [False, True])
def test_metaspace(wrong_texts, scheme, split):
    options = {"replacement": "é", "prepend_scheme": scheme, "split": split}
    added = [AddedToken("cc", special=True), AddedToken("A ")]
    tokenizer = tokenizer_with(
        pre.Metaspace(**options), decoder=decoders.Metaspace(**options), added=added
    )
    assert wrong_texts(tokenizer) == []


@pytest.mark.slow
@pytest.mark.parametrize("option", ["lstrip", "rstrip", "single_word"])
def test_added_tokens_that_overlap(option):
    added = [AddedToken(text, **{option: True}) for text in ("ab", "abc", "é")]
    added += [AddedToken("bc", special=True, normalized=True), AddedToken(" \n")]
    assert misread(tokenizer_with(added=added)) == []


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"unk_token": "?"},
        {"unk_token": "?", "fuse_unk": True},
        {"unk_token": "?", "fuse_unk": True, "byte_fallback": True},
    ],
    ids=str,
)
def test_characters_with_no_token(wrong_texts, options):
    """`x` and `ü` have tokens for their bytes, and `z` and `世` have none."""
    more, merges = ["?", "<0x78>", "<0xC3>", "<0xBC>"], [("<0x78>", "a"), ("b", "?")]
    assert wrong_texts(tokenizer_with(more=more, merges=merges, **options), "abxüz世") == []


@pytest.mark.parametrize("fuse_unk", [False, True])
def test_an_unknown_is_owed_across_any_number_of_fallback_characters(wrong_texts, fuse_unk):
    tokenizer = tokenizer_with(
        more=["?", "<0x78>"], unk_token="?", fuse_unk=fuse_unk, byte_fallback=True
    )
    assert wrong_texts(tokenizer, "axz") == []


def test_a_token_that_strips_more_of_itself(wrong_texts):
    assert wrong_texts(tokenizer_with(added=[AddedToken("\n", rstrip=True)]), "a \n\n") == []


def test_a_fallback_token_that_merges(wrong_texts):
    more = [f"<0x{byte:02X}>" for byte in range(256)]
    tokenizer = tokenizer_with(
        more=more, merges=[("<0x78>", "a"), ("b", "<0xC3>")], byte_fallback=True
    )
    assert wrong_texts(tokenizer, "abxü") == []


@pytest.mark.parametrize("ignore_merges", [False, True])
def test_a_token_that_its_own_text_does_not_merge_to(wrong_texts, reader, ignore_merges):
    vocabulary = {token: id_ for id_, token in enumerate(["a", "b", "c", " ", "bc", "ab", "abc"])}
    merges = [("b", "c"), ("a", "b"), ("ab", "c")]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=ignore_merges))
    encode = reader(file_of(tokenizer)).encode
    assert encode("abc") == ([6] if ignore_merges else [0, 4])
    assert encode("abc ") == [0, 4, 3]  # a part of a piece is never taken whole
    assert wrong_texts(tokenizer, "abc ") == []


@pytest.mark.slow
def test_ids_and_ranks_of_19_bits():
    """As Gemma has. Each way to cut a word of x and y is a merge, and the two that matter come last."""
    words = [
        "".join(word) for size in range(1, 15) for word in itertools.product("xy", repeat=size)
    ]
    cuts = [(word[:at], word[at:]) for word in words for at in range(1, len(word))]
    pairs, tokens = [*cuts[: 1 << 18], ("a", "b"), ("ab", "c")], [*words, *"abc", "ab", "abc"]
    ids = random.Random(0).sample(range(1 << 17, 300_000), len(tokens))
    tokenizer = Tokenizer(models.BPE(dict(zip(tokens, ids, strict=True)), pairs))
    assert misread(tokenizer, "abcxy") == []


@pytest.mark.slow
def test_ids_with_a_gap():
    reader = CReader(file_of(Tokenizer(models.BPE({"a": 0, "": 1, "b": 3}, []))))
    assert (reader.token_count, reader.encode("ab"), reader.decode([0, 1, 3])) == (
        4,
        [0, 3],
        b"a  b",
    )
    with pytest.raises(ReaderError, match="BAD_ID"):
        reader.decode([2])


def edited(tokenizer, **model):
    description = json.loads(tokenizer.to_str())
    description["model"] |= {"merges": [], **model}
    return Tokenizer.from_str(json.dumps(description))


REFUSED = {
    "normalizer Lowercase": lambda: tokenizer_with(normalizer=normalizers.Lowercase()),
    "normalizer NFD": lambda: tokenizer_with(normalizer=normalizers.NFD()),
    "pre-tokenizer Whitespace": lambda: tokenizer_with(pre.Whitespace()),
    "Metaspace, as it comes after ByteLevel": lambda: tokenizer_with(
        pre.ByteLevel(use_regex=False), pre.Metaspace()
    ),
    "Metaspace.* after Prepend": lambda: tokenizer_with(
        pre.Metaspace(prepend_scheme="first"), normalizer=normalizers.Prepend("a")
    ),
    "decoder WordPiece": lambda: tokenizer_with(decoder=decoders.WordPiece()),
    "decoder Strip": lambda: tokenizer_with(decoder=decoders.Strip(" ", left=1)),
    "decoder Replace": lambda: tokenizer_with(
        decoder=decoders.Sequence([decoders.Fuse(), decoders.Replace("ab", "c")])
    ),
    "end_of_word_suffix": lambda: edited(tokenizer_with(), end_of_word_suffix="</w>"),
    "continuing_subword_prefix": lambda: edited(tokenizer_with(), continuing_subword_prefix="##"),
    "dropout": lambda: tokenizer_with(dropout=0.1),
    "unk_token '<none>'": lambda: tokenizer_with(unk_token="<none>"),
    "ignore_merges.* 1,023 bytes": lambda: tokenizer_with(more=["a" * 1024], ignore_merges=True),
    "17 steps": lambda: tokenizer_with(
        normalizer=normalizers.Sequence([normalizers.Prepend("a")] * 17)
    ),
    "two tokens have one id": lambda: Tokenizer(models.BPE({"a": 0, "b": 1, "c": 1}, [])),
    "ids, which pass": lambda: Tokenizer(models.BPE({"a": 0, "b": (1 << 21) - 1}, [])),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_the_file_cannot_hold_is_named(name):
    with pytest.raises(CannotHoldError, match=name):
        file_of(REFUSED[name]())


@pytest.mark.slow  # finding the tables of NFC takes a second
def test_an_added_token_that_begins_a_decomposed_character_is_refused():
    tokenizer = tokenizer_with(
        pre.Metaspace(prepend_scheme="first"), normalizer=normalizers.NFC(), added=["\u0915"]
    )
    with pytest.raises(CannotHoldError, match="token '\u0915', which is the start of a character"):
        file_of(tokenizer)


@pytest.mark.parametrize(
    ("pattern", "said"),
    [
        ("(?<=a)b", r"`\(\?<=a\)b` at character 1"),
        ("a(?!bc)", "at character 2"),
        (r"(a)\1", r"`\\1`"),
        (r"\bab", r"`\\bab`"),
        ("^a", r"`\^a`"),
        ("(?i)a", "at character 1"),
        ("(?i:'st)", "at character 1"),  # which a ligature matches too
        ("(?>ab|a)b", "at character 1"),
        ("a{1,3}+", r"`\+`"),
        ("a{2}?b", r"`\?b`"),
        ("a{,2}b", "at character 2"),
        ("(?:a*)+b", "at character 7"),
        ("a*", "empty"),
        ("[ab]*a[ab]{16}", "too large"),
    ],
)
def test_a_pattern_that_a_dfa_may_read_otherwise_is_refused(pattern, said):
    with pytest.raises(CannotHoldError, match=f"pre-tokenizer Split, as its pattern.*{said}"):
        file_of(splitting(pattern))
