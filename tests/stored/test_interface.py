"""The interface is that of the last release, but for the changes that are listed here."""

import json

import pytest

from tests.stored import interface
from tests.stored.archives import RELEASES
from tests.support.root import Root

RECORDED = json.loads((RELEASES / "4330472/interface.json").read_text())
STREAMS = {
    name: RECORDED["shardfeed"][f"Client.{name}"].replace("prefetch=64", "prefetch=256")
    for name in ("calibration", "tokens", "validation")
}
RUN_GAUGES = (
    "ranks",
    "tokens",
    "samples",
    "tokens_per_second",
    "samples_per_second",
    "epoch",
    "epoch_ratio",
    "waiting_ratio",
)

CHANGES = {
    "shardfeed": {
        "Client.calibration": STREAMS["calibration"],
        "Client.tokens": STREAMS["tokens"][:-1] + ", pack=False)",
        "Client.validation": STREAMS["validation"][:-1] + ", pack=False)",
        "NotReadyError.__init__": "(self, *arguments, progress=None, share=0.0)",
        "Stream.step_rows": "(self, batch)",
        "Batch.place": None,  # the manual never showed it
        "Batch.position": "attribute",
    },
    "shardfeed.clients.torch": {"Loader.steps": "(self, accumulation)"},
    "shardfeed.clients.transformers": {
        # It is still a Trainer, and these members override the Trainer's own.
        "StreamTrainer": "class(StreamEvaluator)",
        "StreamTrainer.call_model_init": "(self, *arguments, **keywords)",
        "StreamTrainer.get_batch_samples": "(self, epoch_iterator, num_batches, *_)",
        "StreamTrainer.log": "(self, logs, *arguments, **keywords)",
        "StreamTrainer.loss_is_scaled_for_ga": "attribute",
        "StreamTrainer.predict": "(self, *arguments, **keywords)",
    },
    "commands": {
        "init --tokenizer": "default None",
        "inspect --json": "default False",
        "inspect --seq-len": "default None",
        "tokenize": "root",
        "tokenize --again": "default False",
    },
    "metrics": {
        **{f"shardfeed_run_{name}": "gauge run" for name in RUN_GAUGES},
        "shardfeed_run_passes": "gauge run source",
    },
    "configuration": {
        "text.dir": 'default "text", takes [false, "text"]',
        "text.column": 'default null, takes ["text"]',
        "calibration.text_column": 'default null, takes ["text"]',
        "calibration.embedding_column": 'default null, takes ["text"]',
        "server.curve_on_loopback": None,
        "shards.index": "default true, takes [false, true]",
        "bpe.special_tokens": 'default [], takes ["text", ["text"]]',
        "bpe.source": 'default "tokenizer", takes [false, "text"]',
    },
}
"""What has changed on purpose, by part. None stands for a thing that is gone."""


def unlisted_changes(part, now):
    """What each thing should be and what it is, where the two differ."""
    expected = RECORDED[part] | CHANGES.get(part, {})
    return {
        name: (expected.get(name), now.get(name))
        for name in expected.keys() | now.keys()
        if now.get(name) != expected.get(name)
    }


@pytest.mark.parametrize(
    ("module", "needs"),
    [
        pytest.param(module, needs, marks=[pytest.mark.slow] if needs else [])
        for module, needs in interface.MODULES.items()
    ],
)
def test_public_names_and_signatures(module, needs):
    if needs:
        pytest.importorskip(needs)
    assert unlisted_changes(module, interface.names(module)) == {}


def test_commands_and_flags():
    assert unlisted_changes("commands", interface.commands()) == {}


def test_configuration_keys():
    assert unlisted_changes("configuration", interface.configuration()) == {}


@pytest.mark.slow
def test_status_and_metrics(tmp_path):
    now = interface.monitoring(Root(tmp_path))
    assert unlisted_changes("metrics", now["metrics"]) == {}
    # `status --json` may gain keys.
    assert {key: now["status"].get(key) for key in RECORDED["status"]} == RECORDED["status"]
