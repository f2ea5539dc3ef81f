"""Validation streams: every target of one version of val.bin, once, in a fixed order.

The stream has a single segment. It reads the version from the store and not from val.bin itself,
since that file changes as shards land. In the store, a version is a manifest that lists one **piece**
for each source, and a piece holds that source's documents (`format`, `piece`). `rows` cuts
or packs a source into rows, `plan` deals those to the ranks, and `reader` makes the batches.
"""
