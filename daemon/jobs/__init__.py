"""The jobs. Each is a package here, and a line in `registry.py`."""
