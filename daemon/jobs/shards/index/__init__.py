"""The index job, which reads each shard through once, and stores what `daemon/corpus/index_file.py` lists.

The shards job tells it of each survey, and publishes a shard to token streams once it is indexed.

    job          decides which shards to read, and keeps the results; it runs in the supervisor
    task         reads one shard; it runs in a builder
    beginnings   finds where a shard's documents begin
"""
