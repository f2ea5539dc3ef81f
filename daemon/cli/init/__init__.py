"""`shardfeed init`: a first shardfeed.toml, from what the shards and the tokenizer show."""
