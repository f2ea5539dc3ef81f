"""What earlier releases stored, and tests that it all still opens and gives the same results.

`record.py` runs once for each release, in that release's environment. It has the release build
each root of `roots.py`, and packs the root into `releases/NAME/`. Beside the files, an archive
holds what the release did when it was started on them again: the versions that it served, and
the batches that followed each saved stream state. The tests unpack an archive, start today's
daemon on it, and expect the same. They never run an old release.

A release's files are never recorded again. A test that fails here has found a change that users
of that release would meet.
"""
