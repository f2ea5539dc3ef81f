"""The corpus: the list of shards that token streams read."""
