"""Record a release: run `PYTHON -m tests.stored.record NAME`, where PYTHON has it installed.

The files go to tests/stored/releases/NAME. One that is already there is never replaced.
"""

import argparse
import json
from tempfile import TemporaryDirectory

from tests.stored import first_release_roots, interface, roots, script_roots
from tests.stored.archives import RELEASES, files_of, pack
from tests.stored.results import batches, encoder_tables, in_service, outputs
from tests.support.daemon import serving
from tests.support.root import Root

EVERY_RELEASE = [
    roots.plain_runs,
    roots.mixed_runs,
    roots.renamed_shard,
    roots.lowered_holdout,
    roots.bad_inputs,
    roots.unmounted_shards,
    roots.other_settings,
    script_roots.scripts_with_no_configuration,
    script_roots.scripts_with_the_example_configuration,
]
FIRST_RELEASE_ONLY = [
    first_release_roots.unchecked_inputs,
    first_release_roots.index_cache,
    first_release_roots.bare_validation_pins,
]
ROOTS = {fill.__name__: fill for fill in EVERY_RELEASE + FIRST_RELEASE_ONLY}


def record_root(fill, root, archive):
    """The files are taken before the last start, so they lack the pins that resuming makes."""
    expected = {"streams": {}, **fill(root)}
    files = files_of(root)
    with serving(root) as daemon:
        expected |= {
            "in_service": in_service(daemon),
            "outputs": outputs(root),
            "encoder_tables": encoder_tables(root),
            "batches": batches(daemon.client, expected["streams"]),
        }
    assert all(expected["batches"].values()), "a stream gave no batch"
    pack(archive, root, files, expected)


def record_interface(root, path):
    described = {module: interface.names(module) for module in interface.MODULES}
    described |= {"commands": interface.commands(), "configuration": interface.configuration()}
    described |= interface.monitoring(root)
    with path.open("x") as file:
        print(json.dumps(described, indent=1, sort_keys=True), file=file)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.stored.record", description=__doc__)
    parser.add_argument("name", help="the release's name, such as 0.2.0")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=[*ROOTS, "interface"],
        default=[*(fill.__name__ for fill in EVERY_RELEASE), "interface"],
        metavar="PART",
        help=f"of {', '.join(ROOTS)}, interface",
    )
    options = parser.parse_args()
    folder = RELEASES / options.name
    folder.mkdir(exist_ok=True)
    for part in options.only:
        with TemporaryDirectory() as temporary:
            if part == "interface":
                record_interface(Root(temporary), folder / "interface.json")
            else:
                record_root(ROOTS[part], Root(temporary), folder / f"{part}.tar.xz")
        print(f"Recorded {part}.", flush=True)


if __name__ == "__main__":
    main()
