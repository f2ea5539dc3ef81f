"""The corpus: the list of the shards that token streams may read, each with its hold-out.

The shards job builds the corpus, and feeders start rounds from it. This package is what the two
have in common, and it does no I/O.

    snapshot     the stored list, and the facts about the shards that no snapshot holds
    identity     following a shard from one list to the next, through renames, copies and growth
    holdouts     how many tokens at each shard's head are kept from training
    objections   the reasons why a new token stream may be refused
"""
