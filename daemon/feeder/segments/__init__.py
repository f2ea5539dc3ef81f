"""The daemon's half of each kind of stream: choosing a segment's snapshot, and starting the segment.

A segment is opened in two requests. For `resolve`, the kind's `choose_snapshot` says which snapshot
the segment should read, and the feeder pins that for the run. For `subscribe`, `start` turns the
cursor and the snapshot into a `Segment`: a cursor with its ledger brought up to date, and the
location of the data. From there on only the reader in `protocol/streams` is needed, so a trainer on
this host can do the rest itself.

Each kind has a subclass of `Segments`, and a line in `kinds.py`. The code runs in a feeder's threads,
and may block. It reaches the rest of the daemon only through a `Host`.
"""
