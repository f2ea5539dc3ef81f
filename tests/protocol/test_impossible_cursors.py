"""A cursor that no stream could have saved is refused, and never gives other data."""

import pytest

from shardfeed import ProtocolError, StateError
from shardfeed.protocol.cursor import Cursor
from shardfeed.protocol.settings import Share
from shardfeed.protocol.streams.tokens.ledger import Ledger
from shardfeed.protocol.streams.tokens.reader import TokenReader
from shardfeed.protocol.streams.tokens.settings import TokenSettings
from shardfeed.protocol.streams.tokens.shard import Shard, ShardFolder
from shardfeed.protocol.streams.validation.plan import PassPlan
from shardfeed.protocol.streams.validation.settings import ValidationSettings

SEQ_LEN = 4
TEN_WINDOWS = Shard("a.bin", "<u2", 0, 10 * SEQ_LEN + 1, "digest", 0)


def ledger(carry=()):
    return Ledger([TEN_WINDOWS], [0], [True], list(carry))


@pytest.mark.parametrize("offset", [-1, 1 << 62])
def test_a_number_that_int64_arithmetic_cannot_take(offset):
    with pytest.raises(ProtocolError, match=r"'offset'.*out of range"):
        Cursor.from_plain(Cursor(offset=offset).to_plain())


@pytest.mark.parametrize("carried", [(1, 0), (0, 10)])
def test_a_carried_window_that_no_shard_has(carried):
    assert Ledger.read(ledger([(0, 9)]).paged(), SEQ_LEN).carry == [(0, 9)]
    with pytest.raises(ProtocolError, match="no shard has"):
        Ledger.read(ledger([carried]).paged(), SEQ_LEN)


def test_an_offset_past_a_token_round(tmp_path):
    reader = TokenReader(TokenSettings(SEQ_LEN, 1, 0, 100), ShardFolder(str(tmp_path)), ledger())
    assert next(reader.steps(Cursor(step=10, offset=10), Share())).following._replace(
        ledger=None
    ) == Cursor(epoch=1)
    with pytest.raises(StateError, match="past its round's end"):
        next(reader.steps(Cursor(step=11, offset=11), Share()))


def test_an_offset_past_the_validation_pass():
    plan = PassPlan(ValidationSettings(SEQ_LEN, 1), [TEN_WINDOWS.tokens])
    assert next(plan.deal(9, Share())).last
    with pytest.raises(StateError, match=r"past the end of val\.bin"):
        next(plan.deal(10, Share()))
