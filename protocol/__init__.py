"""The code that the daemon and its clients both run. Nothing here opens a socket.

There are two packages. `streams` says which rows make each batch, and reads them. `wire` says what
the messages between a client and the daemon look like. The modules beside them serve both: errors,
checks of arguments, the decoder of records, files, stored objects, and how a daemon is found.
"""
