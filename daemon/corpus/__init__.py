"""The corpus: the list of the shards that token streams may read, each with its hold-out.

The shards job and the index job build the corpus, and feeders start rounds from it. This package is
what they have in common. It reads nothing but the store.

    snapshot     the stored list, and the facts about the shards that no snapshot holds
    index_file   what is stored about each shard's documents
    hashes       when two documents are equal
    identity     following a shard from one list to the next, through renames, copies and growth
    holdouts     what is kept from training: tokens by their position, and documents by their content
    objections   the reasons why a new token stream may be refused
    census       what `shardfeed inspect` counts in the indexes
"""
