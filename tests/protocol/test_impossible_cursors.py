"""A cursor that no stream could have saved is refused, and never gives other data."""

import pytest

from shardfeed import ProtocolError, StateError
from shardfeed.protocol.streams.cursor import Cursor
from shardfeed.protocol.streams.interface import uncached
from shardfeed.protocol.streams.paged_ledger import PagedLedger
from shardfeed.protocol.streams.tokens.ledger import Ledger, read_ledger
from shardfeed.protocol.streams.tokens.reader import TokenReader, location_of
from shardfeed.protocol.streams.tokens.settings import TokenSettings
from shardfeed.protocol.streams.tokens.shard import Shard
from shardfeed.protocol.streams.validation.plan import PassPlan
from shardfeed.protocol.streams.world import World
from shardfeed.protocol.wire.pages import write_cursor

SEQ_LEN = 4
TEN_WINDOWS = Shard("a.bin", "<u2", 0, 10 * SEQ_LEN + 1, "digest", 0)


def ledger(carry=()):
    return Ledger([TEN_WINDOWS], [0], [True], [0], list(carry))


def read_back(ledger):
    return read_ledger(TokenSettings(SEQ_LEN, 1, 0, 100), Cursor(ledger=ledger.paged()))


@pytest.mark.parametrize("offset", [-1, 1 << 62])
def test_a_number_that_int64_arithmetic_cannot_take(offset):
    with pytest.raises(ProtocolError, match=r"'offset'.*out of range"):
        Cursor.from_plain(write_cursor(Cursor(offset=offset)))


@pytest.mark.parametrize("carried", [(1, 0), (0, 10)])
def test_a_carried_window_that_no_shard_has(carried):
    assert read_back(ledger([(0, 9)])).carry == [(0, 9)]
    with pytest.raises(ProtocolError, match="no shard has"):
        read_back(ledger([carried]))


def test_an_offset_past_a_token_round(tmp_path):
    location = location_of(str(tmp_path), str(tmp_path))
    reader = TokenReader(TokenSettings(SEQ_LEN, 1, 0, 100), location, ledger(), uncached)
    assert next(reader.steps(Cursor(step=10, offset=10), World())).following._replace(
        ledger=None
    ) == Cursor(epoch=1)
    with pytest.raises(StateError, match="past its round's end"):
        next(reader.steps(Cursor(step=11, offset=11), World()))


def test_an_offset_past_the_validation_pass():
    plan = PassPlan(1, [10])
    assert next(plan.deal(9, World())).is_last
    with pytest.raises(StateError, match=r"past the end of val\.bin"):
        next(plan.deal(10, World()))


def test_a_count_of_repeats_that_int64_arithmetic_cannot_take():
    settings = TokenSettings(SEQ_LEN, 1, 0, 100, {"*": 1})
    whole = read_ledger(settings, Cursor(ledger=ledger().paged())).paged()
    with pytest.raises(ProtocolError, match=r"repeats.*int64"):
        read_ledger(settings, Cursor(ledger=whole | PagedLedger.of({"mix_repeats": [1 << 63]})))
