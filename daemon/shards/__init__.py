"""Token shards: their formats, their heads, and the corpus that token streams read."""
