"""The list of what is passed over in the shards folder. Its size does not grow with the folder's."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from shardfeed.daemon.jobs.shards.folder import OTHER_KIND, UNLISTED, SortedFiles, leftovers
from shardfeed.daemon.jobs.shards.other_inputs import OtherInputs
from shardfeed.daemon.problems import Problem, warning
from shardfeed.daemon.watching.listing import Listing, Tally

PassedOver = dict[str, Tally]
"""By reason."""
_NAMES_IN_A_LINE = 3


def passed_over(
    listing: Listing, files: SortedFiles, by_content: Mapping[str, str], others: OtherInputs
) -> PassedOver:
    """`by_content` has the reason for each file that was opened, and proved to be no shard."""
    tallies = {
        why: replace(one, first=list(one.first))
        for why, one in listing.unwanted.items()
        if not why.startswith(UNLISTED)
    }
    for name, why in {**files.refused, **leftovers(listing.files, files), **by_content}.items():
        if not others.has(name):
            tallies.setdefault(why, Tally()).add(name)
    return dict(sorted(tallies.items()))


def as_status(tallies: PassedOver) -> dict[str, list[dict[str, object]]]:
    """What could be data, as `status` has it."""
    rows = [
        {
            "reason": why,
            "count": tally.count,
            "files": tally.first,
            "message": described(why, tally),
        }
        for why, tally in tallies.items()
        if why != OTHER_KIND
    ]
    return {"passed_over": rows}


def described(why: str, tally: Tally) -> str:
    names = tally.first[:_NAMES_IN_A_LINE]
    more = f" and {tally.count - len(names):,} more" if tally.count > len(names) else ""
    return f"{', '.join(names)}{more} ({why})"


def no_shard(folder: Path, tallies: PassedOver) -> Problem:
    found = "; ".join(described(why, tally) for why, tally in tallies.items())
    remedy = "Put token shards there, or check shards.dir, shards.include and shards.exclude"
    return warning(folder, f"it holds no shard, but only {found}", remedy)
