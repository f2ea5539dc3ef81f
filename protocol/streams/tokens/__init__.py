"""Token streams: fixed-length windows of the shards, read where the shards lie.

Each shard is cut into **windows** of `seq_len + 1` tokens, starting after its **hold-out**, the
tokens at its head that belong to validation. An epoch serves each window once. It is divided into
**rounds** of `refresh_windows` windows, and each round reads one snapshot. So a shard that lands in
mid-epoch joins at the next round.

The cursor's **ledger** lists the epoch's shards, and how many windows were taken from each before
the current round. From the ledger alone, `plan` works out the round's **slots**: which window of
which shard comes at each position. `reader` reads those windows, and gives the next round's ledger
with the last step.

Each line of the ledger is an **entry**: a **span** of a shard, which at first is all of it. What is added
to a shard later is another entry. With `pack`, a span is cut into **packed rows** of whole documents, and
those take the place of windows. `tables` has the files that say where such rows lie, and which windows
are skipped because they overlap a copy of a validation document.

With `mix`, the shards are grouped into **sources**, one for each key. A **pass** is one reading of a
source, and an epoch may hold several passes of a small source. `quotas` decides how many rows each
source gives to a round, and `mixture` keeps the counts of passes.

A feeder adds a snapshot's shards to the ledger as each round starts. That code is in
`daemon/feeder/segments/tokens`.
"""
