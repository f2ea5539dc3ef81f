"""Token streams: windows of the shards, read in place. A segment is a round."""
