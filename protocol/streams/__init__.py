"""The kinds of stream. A batch is a pure function of snapshot, settings and cursor.

Feeders run this code, and so does a trainer on the daemon's host, so both give the same bytes.
The order is part of the contract: a checkpoint from one release must resume in the next.

Each kind is a package with the same four modules, whatever else it needs, and a line in `kinds.py`:

    settings   what decides the batches
    plan       which rows make each step, with no I/O
    reader     the steps of one segment, read by that plan
    kind       how a segment starts and is opened, and the `KIND` that ties these together
"""
