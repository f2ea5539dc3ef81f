"""The kinds of stream: which rows make each batch, and how they are read.

A batch is a pure function of a snapshot, the stream's settings, a cursor and the rank. Feeders run
this code, and so does a trainer on the daemon's host, so both get the same bytes. The order of
batches must never change, because a checkpoint from one release must resume in the next.

In this package a job is a training job, with all of its ranks. A plan **deals** each step's rows out to
those ranks, so rows that were dealt are rows that were served.

Each kind is a package with at least these four modules, and has a line in `kinds.py`:

    settings   the arguments that decide the batches
    plan       which rows make each step, with no I/O
    reader     the steps of one segment, read by that plan
    kind       the `KIND` that ties these together, and what a client does to the kind's cursors

Choosing a segment's snapshot and starting the segment need the daemon. That half of each kind is in
`daemon/feeder/segments`.
"""
