"""What all jobs share: compare the files with the catalog, and have builders make what differs."""
