"""What a detached daemon tells the client that started it: any message, then one of these lines."""

READY = "ready"
LOCKED = "locked"
"""By a process on this host, so a daemon is there or may be soon."""
BAD_CONFIGURATION = "bad configuration"
FAILED = "failed"
