"""val.bin and val.json, assembled from the heads of the shards."""
