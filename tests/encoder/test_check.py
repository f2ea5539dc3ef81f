"""The check before publishing notices a file that differs from its tokenizer."""

from dataclasses import replace

import numpy as np
import pytest
from tokenizers import AddedToken

from shardfeed.daemon.jobs.encoder.check import MismatchError, check
from shardfeed.daemon.jobs.encoder.compiler import compile_encoder
from shardfeed.daemon.jobs.encoder.layout import EncoderFile
from shardfeed.daemon.jobs.tokenizer.pipeline import Pipeline
from tests.encoder import pipelines
from tests.support import tokenizers

pytestmark = pytest.mark.slow


def without_step(number):
    return lambda file: replace(file, steps=file.steps[:number] + file.steps[number + 1 :])


def with_model(**changes):
    def change(file):
        changed = {name: how(getattr(file.model, name)) for name, how in changes.items()}
        return replace(file, model=replace(file.model, **changed))

    return change


DAMAGE = {
    "no added tokens": without_step(0),
    "no NFC": without_step(1),
    "no pattern": without_step(2),
    "the last two merges swapped": with_model(merged=lambda ids: np.r_[ids[:-2], ids[:-3:-1]]),
    "cuts everywhere": with_model(joins=lambda joins: bytes(len(joins))),
    "wrong bytes": with_model(byte_ids=lambda ids: ids[::-1]),
    "a space stripped": lambda file: replace(file, strip=1),
    "a wrong token": lambda file: replace(file, strings=file.strings.replace(b"<HALT>", b"<HELP>")),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_noticed(damage):
    damaged = DAMAGE[damage](EncoderFile.unpack(pipelines.encoder_file("qwen")))
    with pytest.raises(MismatchError):
        check(damaged.pack(), pipelines.loaded("qwen").pipeline)


@pytest.mark.parametrize("name", [*pipelines.TRAINED, "sentencepiece"])
def test_a_right_file_passes(name):
    ticks = []
    check(pipelines.encoder_file(name), pipelines.loaded(name).pipeline, lambda: ticks.append(1))
    assert len(ticks) > 300  # one for each text


def test_a_text_that_the_library_panics_on_is_passed_over():
    added = [AddedToken("a", rstrip=True), AddedToken(" ", lstrip=True)]
    tokenizer = tokenizers.byte_level()
    tokenizer.add_tokens(added)
    with pytest.raises(BaseException, match="AddedVocabulary bad split"):
        tokenizer.encode("a   b")
    pipeline, ticks = Pipeline.of(tokenizer), []
    check(compile_encoder(pipeline).pack(), pipeline, lambda: ticks.append(1))
    assert len(ticks) > 300
