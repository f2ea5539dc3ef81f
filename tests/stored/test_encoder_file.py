"""A file of format 1 gives the same ids in every later reader.

encoder-format-1.bin.gz has a step of each kind. It is never made again.
"""

import gzip
from pathlib import Path

import pytest

from shardfeed.daemon.jobs.encoder.layout import EncoderFile
from tests.encoder.agreement import PythonReader
from tests.support.c_reader import CReader

DATA = gzip.decompress(Path(__file__).with_name("encoder-format-1.bin.gz").read_bytes())
TEXT = "<s>the cafe\u0301 \ufb01nds  <left>1234 \u4e16\u0416 unmergeables"
# What tokenizers 0.23 gave.
IDS = [2589, 1719, 404, 151, 156, 184, 416, 391, 154, 169, 2592, 2269, 332, 81, 23, 0, 715, 402]
IDS += [168, 443, 654, 169]
DECODED = "<s>the caf\xe9 finds<left> 1234 <0xD0><0x96><unk> unmergeables"


@pytest.mark.parametrize("reader", [pytest.param(CReader, marks=pytest.mark.slow), PythonReader])
def test_its_ids_and_text(reader):
    assert reader(DATA).encode(TEXT) == IDS
    assert reader(DATA).decode(IDS).decode() == DECODED


def test_it_is_written_as_it_was():
    assert EncoderFile.unpack(DATA).pack() == DATA
