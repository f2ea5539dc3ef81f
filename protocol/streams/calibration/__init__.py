"""Calibration streams: rows of tokens, each with a teacher's embedding. A segment is an epoch.

The daemon compiles each **set** into immutable files (`layouts`, `set_files`, `stored_set`), and a snapshot
names a version of each of the stream's sets. `samples` numbers the rows that the stream draws on. `order`
shuffles them, and cuts the epoch into **sort windows**. `plan` sorts one window at a time by length,
and cuts it into batches of about `batch_tokens` tokens. `rows` copies a batch out of the files, and
`reader` puts these steps together.

A set's **shape** is its width, prefixes, `eos` and `pad`. A stream never changes shape (`shapes`).
If `batch_tokens` or the sets change in mid-epoch, the epoch goes on as a new **part**, with the
samples that the earlier parts left (`ledger`).
"""
