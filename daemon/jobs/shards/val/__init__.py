"""val.bin and val.json, which are assembled from the pieces that the surveys stored.

A version of val.bin is stored only as its manifest, which lists its pieces. So versions share their
pieces, and any earlier version can be put together again without reading a shard.

    stage      decides when to build, and reports the problems; it runs in the supervisor
    assembly   plans a version, and holds the builder's tasks that store it and write it out
    fetch      serves any stored version in chunks; it runs in a feeder
"""
