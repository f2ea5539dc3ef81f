"""Finding out which input files exist, and when they have stopped changing."""
