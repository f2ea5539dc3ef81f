"""Building a calibration set in the test's own process, and reading its rows back."""

from contextlib import closing
from typing import NamedTuple

import numpy as np

from shardfeed.daemon.jobs.calibration.job import CalibrationJob
from shardfeed.protocol.files import stamp_at
from shardfeed.protocol.streams.calibration.reader import CalibrationReader
from shardfeed.protocol.streams.calibration.settings import CalibrationSettings
from shardfeed.protocol.streams.calibration.stored_set import StoredSet
from shardfeed.protocol.streams.cursor import Cursor
from shardfeed.protocol.streams.world import World
from tests.support.in_process import Jobs
from tests.support.root import SampleSet


class Served(NamedTuple):
    rows: list | None
    """Each sample's tokens as a document, up to its eos. None if the set is not in service."""
    status: dict
    problems: str


def land_lines(root, lines, width=12):
    embeddings = np.random.default_rng(0).standard_normal((2, len(lines), width), np.float32)
    return root.calibration(data=SampleSet(lines, *embeddings))


def build_set(root):
    """Build the root as `shardfeed build` does, and return what became of the set v6."""
    with closing(Jobs(root, kinds=[CalibrationJob], serving=False)) as jobs:
        jobs.refresh()
        (status,) = jobs[CalibrationJob].status_sections()["sets"]
        key = jobs[CalibrationJob].current("v6")
        return Served(key and _rows(jobs.context.inventory.store.path(key)), status, jobs.problems)


def _rows(path):
    settings = CalibrationSettings(("v6",), 10_000, 0, 65_536, 1, role="doc")
    reader = CalibrationReader(settings, [StoredSet((path, stamp_at(path)))])
    rows = {}
    for step in reader.steps(Cursor(), World()):
        columns = (step.arrays[key].tolist() for key in ("idx", "tokenized", "eos_pos"))
        rows |= {index: row[: end + 1] for index, row, end in zip(*columns, strict=True)}
    return [row for _, row in sorted(rows.items())]
