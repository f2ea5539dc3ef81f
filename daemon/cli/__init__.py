"""The command line. It is the only part of the daemon that may import the clients."""
