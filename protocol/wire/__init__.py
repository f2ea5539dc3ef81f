"""The messages between a client and the daemon. docs/4-reference/protocol.md is their specification.

`messages` frames a message and checks its version. `requests` declares the records that open a
stream, carry its batches and report on it. Most of those hold a cursor, whose ledger may list
200,000 shards, so `pages` sends only the parts of a ledger that the other side lacks.
"""
