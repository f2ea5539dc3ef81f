"""A ledger as pages: what travels, and what a receiver makes of it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardfeed import ProtocolError
from shardfeed.protocol.records import pack, unpack
from shardfeed.protocol.streams.paged_ledger import MAX_LEDGER_BYTES, PagedLedger
from shardfeed.protocol.wire.pages import PagesMissingError, ledger_from_outline, outline_of

NAMES = [f"{number:0100}" for number in range(5000)]
FIELDS = st.dictionaries(st.sampled_from("abcd"), st.lists(st.integers(0, 3), max_size=2))


@given(FIELDS, FIELDS)
def test_an_outline_and_the_earlier_pages_give_the_ledger(earlier, plain):
    known = PagedLedger.of(earlier).pages
    sent = unpack(pack(outline_of(PagedLedger.of(plain), known)), "")
    assert dict(ledger_from_outline(sent, known)) == plain
    assert (PagedLedger.of(earlier).key() == PagedLedger.of(plain).key()) == (earlier == plain)


def test_one_more_shard_sends_only_the_ends_of_a_column():
    before, after = (PagedLedger.of({"name": names}) for names in (NAMES[:-1], NAMES))
    travels = [isinstance(page, bytes) for page in outline_of(after, before.pages)["name"]]
    assert travels == [True, *[False] * 6, True]


def test_pages_that_are_lacking_are_named_and_those_that_came_are_kept():
    ledger = PagedLedger.of({"name": NAMES})
    first, *others = ledger.pages
    with pytest.raises(PagesMissingError) as raised:
        ledger_from_outline(outline_of(ledger, others), {})
    assert raised.value.missing == others
    assert [page.digest for page in raised.value.found] == [first]


def test_a_short_outline_cannot_stand_for_a_ledger_past_the_limit():
    known = PagedLedger.of({"name": NAMES}).pages
    full_page = next(iter(known))
    fitting = MAX_LEDGER_BYTES // len(known[full_page].data)
    assert ledger_from_outline({"name": [full_page] * fitting}, known).nbytes == 128 << 20
    with pytest.raises(ProtocolError, match="limit of 128 MiB"):
        ledger_from_outline({"name": [full_page] * (fitting + 1)}, known)


@pytest.mark.parametrize("outline", [None, [], {"name": "digest"}, {"name": [1]}, {1: []}])
def test_what_is_no_outline_is_refused(outline):
    with pytest.raises(ProtocolError, match="list of pages"):
        ledger_from_outline(outline, {})
