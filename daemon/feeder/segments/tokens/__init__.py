"""Starting the rounds of token streams. `protocol/streams/tokens` explains rounds and the ledger.

A round begins in three steps:

1. `corpus` chooses the snapshot: the newest corpus, adjusted for this run. The feeder pins it.
2. `join` adds that snapshot's shards to the ledger that the last round left.
3. `rounds` packs the new ledger into the cursor, and returns it with the round's warnings.

Step 1 tries step 2 before anything is pinned, so a corpus that cannot serve the round is never
pinned. The result is cached, and all of a job's ranks share it.

`shard_warnings` and `sources` word what the trainer is told, and `files` has the reads from disk.
"""
