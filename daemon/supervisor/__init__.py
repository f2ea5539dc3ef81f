"""The one loop that owns the catalog and runs the other processes."""
