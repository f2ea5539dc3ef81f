"""The code that the daemon and its clients both run. Nothing here opens a socket.

There are two packages. `streams` says which rows make each batch, and reads them. `wire` says what
the messages between a client and the daemon look like. The modules beside them serve both.
Among them, `checks` validates users' arguments, `records` validates the maps that come from a peer or
from a checkpoint, and `endpoint` says how a daemon is found.
"""
