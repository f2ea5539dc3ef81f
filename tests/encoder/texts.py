"""Seeded texts of the kinds on which a tokenizer's readers go wrong."""

import functools
import random
import sysconfig
import unicodedata
from pathlib import Path
from pydoc_data.topics import topics

SENTENCES = [
    "Le cœur a ses raisons, où l'été mûrit déjà. Größe, Straße, İstanbul'da ıslak.",  # noqa: RUF001
    "Tiếng Việt có nhiều dấu: người, được, trường, nghệ thuật.",
    "Сегодня в городе идёт дождь, и всё тихо. Η θάλασσα είναι ήσυχη, ᾠδή.",  # noqa: RUF001
    "今天下午三点，我们在图书馆见面。がぎぐ、パンとコーヒーをください。ｶﾞｷﾞ",  # noqa: RUF001
    "오늘은 날씨가 맑고 바람이 붑니다. 값어치",
    "ذَهَبَ الوَلَدُ إِلَى المَدْرَسَةِ ١٢٣٤. שָׁלוֹם עֲלֵיכֶם",
    "आज मौसम बहुत अच्छा है, ज़रूर क़लम १२३४। বাংলা কোথায়, தமிழ் கொடு, ภาษาไทยน้ำที่",
    "🙂👩\u200d👩\u200d👧🇫🇷 ✔\ufe0f ½ ² Ⅷ ① ﬁ ﷺ ™ \u212b \u2126 \u212a",
    "IT'S he'LL We'Re they'VE i'M you'D don'T it'\u017f 1234567 3.14159 1,000,000 zebra qq the",
]
SPACES = [
    *" " * 8,
    *"\t\n\n\r\x0b\x0c\x1c\x85\xa0\u1680\u180e\u2003\u200b\u2028\u3000\ufeff▁",
    "\r\n",
]
RANGES = [
    (0, 0x7F),
    (0x80, 0x24F),
    (0x370, 0x6FF),
    (0x900, 0xFFF),
    (0x1100, 0x11FF),
    (0x1E00, 0x2BFF),
    (0x3000, 0x33FF),
    (0x4E00, 0xD7FF),
    (0xF900, 0xFFFF),
    (0x10000, 0x1FFFF),
    (0x20000, 0x10FFFF),
]


@functools.cache
def prose():
    return "\n".join(text for _, text in sorted(topics.items()))


@functools.cache
def code():
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))[::4]
    return "\n".join(path.read_text("utf-8") for path in paths)


@functools.cache
def _marks():
    return [chr(code) for code in range(0x20000) if unicodedata.category(chr(code))[0] == "M"]


@functools.cache
def _composites():
    return [chr(code) for code in range(0x30000) if unicodedata.decomposition(chr(code))]


def _excerpt(rng, whole, longest):
    start = rng.randrange(len(whole))
    return whole[start : start + rng.randint(1, longest)]


def _script(rng):
    low, high = rng.choice(RANGES)
    return "".join(chr(rng.randint(low, high)) for _ in range(rng.randint(1, 12)))


def _combining(rng):
    base = rng.choice([rng.choice(_composites()), rng.choice("aeoAu <=\u03b1\u1100\uac00\uac01")])
    common = "\u0300\u0301\u0302\u0308\u0323\u0327\u0338\u0344\u0345\u0f73\u1161\u11a7\u11a8\u3099"
    parts = [*unicodedata.normalize(rng.choice(["NFC", "NFD"]), base)]
    for _ in range(rng.randint(0, 5)):
        parts.insert(rng.randint(1, len(parts)), rng.choice(rng.choice([common, _marks()])))
    return "".join(parts)


def _added(rng, tokens):
    token = rng.choice(tokens)
    return rng.choice([token, token, token, token[:-1], token[1:], f" {token} ", token * 2])


def texts(seed, count, added_tokens):
    """Yield `count` texts. Each joins a few parts, of one kind or of several."""
    rng = random.Random(seed)
    kinds = [
        lambda: _excerpt(rng, prose(), 200),
        lambda: _excerpt(rng, code(), 200),
        lambda: _excerpt(rng, rng.choice(SENTENCES), 60),
        lambda: unicodedata.normalize("NFD", _excerpt(rng, rng.choice(SENTENCES), 30)),
        lambda: _script(rng),
        lambda: _combining(rng),
        lambda: rng.choice(SPACES) * rng.choice([1, 1, 2, 3, rng.randint(1, 60)]),
        lambda: rng.choice("a=-.0'\u4e00") * rng.randint(1, 70),
        lambda: _added(rng, added_tokens),
    ]
    for _ in range(count):
        some = rng.sample(kinds, rng.randint(1, len(kinds)))
        yield "".join(rng.choice(some)() for _ in range(rng.randint(1, 10)))


def training_texts():
    return [*prose()[:40_000].splitlines(True), *code()[:40_000].splitlines(True), *SENTENCES * 4]
