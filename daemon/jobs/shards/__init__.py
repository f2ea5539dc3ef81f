"""Token shards: their formats, what each holds, and their heads."""
