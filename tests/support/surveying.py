"""The builder's survey of a root's one shard, with no daemon."""

from dataclasses import replace

import pytest

from shardfeed.daemon.config.schema import Shards
from shardfeed.daemon.jobs.shards.folder import OtherInputs, classify_files, watch_spec
from shardfeed.daemon.jobs.shards.survey_task import SurveyRequest, SurveySettings, survey_shards
from shardfeed.daemon.store.objects import Store
from shardfeed.daemon.watching.scan import scan
from shardfeed.daemon.workers.heartbeat import Progress
from shardfeed.protocol.streams.validation.piece import Piece
from tests.support import shards
from tests.support.real_text import SEPARATORS
from tests.support.root import SEP

for_each_tokenizer = pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name.endswith("gpt2") else pytest.mark.slow)
        for name in SEPARATORS
    ],
)
"""Runs a test for each real tokenizer. Each takes a second to encode the texts, so only one is quick."""


def survey(root, files=None, **changes):
    """Land `files`, and return the survey of the root's one shard and the bytes that it gives val.bin."""
    shards.put(root, files or {})
    folder, store = root / "tokenized", Store(root.path)
    found = classify_files(scan(watch_spec(folder, Shards(), OtherInputs())).files, Shards()).shards
    settings = replace(SurveySettings("uint16", SEP, False, False, 5), **changes)
    requests = [SurveyRequest(name, stamps, settings) for name, stamps in found.items()]
    ((result, failure),) = survey_shards(Progress(), folder, store, requests)
    if failure:
        raise failure
    return result, result.head and Piece.parse(store.read(result.head.piece)).tokens
