"""The list of steps for a seed.

Hypothesis draws each step's arguments, but not their order: the first examples of its state
machines repeat one or two rules, and real daemons leave time for only a few examples.
"""

import random

import hypothesis

from tests.tools.model.machine import OUTAGES, STEPS, beginnings

_DRAWS = 40


def history(seed, least=2, most=4):
    """Each kind of outage once, and each other step from `least` to `most` times."""
    chance = random.Random(seed)
    steps = []
    for strategy in STEPS.values():
        steps += chance.choices(_examples(strategy, seed), k=chance.randint(least, most))
    steps += [{"step": outage, "pace": chance.choice(steps)["pace"]} for outage in OUTAGES]
    chance.shuffle(steps)
    return [chance.choice(_examples(beginnings, seed)), *steps]


def _examples(strategy, seed):
    examples = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=_DRAWS,
        phases=[hypothesis.Phase.generate],
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(strategy)
    def collect(example):
        examples.append(example)

    collect()
    return examples
