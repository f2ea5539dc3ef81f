"""A batch as a pure function of snapshot, settings and cursor.

Feeders run this code, and so does a trainer on the daemon's host, so both give the same bytes.
The order is part of the contract: a checkpoint from one release must resume in the next.
"""
