"""Validation streams: the rows of one version of val.bin. The one segment is a whole pass."""
