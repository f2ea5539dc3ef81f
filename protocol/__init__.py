"""What the daemon and its clients agree on. Nothing here opens a socket."""
