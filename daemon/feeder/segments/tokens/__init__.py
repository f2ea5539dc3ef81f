"""Starting the rounds of token streams. `protocol/streams/tokens` explains rounds and the ledger.

A round begins in three steps:

1. `choice` chooses the snapshot, and the feeder pins it. `new_stream` may refuse a first round,
   `selection` adjusts the newest corpus for this stream, and `validation_pin` for its run.
2. `round_ledger` brings the last round's ledger up to date. `admission` picks the snapshot's shards,
   `join` adds them, and `cutting` has the new ones cut into rows, by `cutter` and `spans`.
3. `rounds` packs the new ledger into the cursor, and returns it with the round's warnings.

Step 1 tries step 2 before anything is pinned, so a corpus that cannot serve the round is never
pinned. The result is cached, and all of a job's ranks share it.

`shard_warnings` and `sources` word what the trainer is told, and `files` has the reads from disk.
"""
