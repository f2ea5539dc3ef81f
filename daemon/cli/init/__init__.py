"""`shardfeed init`, which writes a first shardfeed.toml from what the root's files show.

Each module looks at one kind of evidence, and yields a **choice** for each key that it has a view on:
a value, the evidence for it in words, and whether the user should check it.

    command           gathers the choices, and writes the file
    saved_tokenizer   first saves the tokenizer that `--tokenizer` names
    text              `[shards]` and `[val]`, for a root with text
    folder            finds the shards
    shards            `[shards]`, from a sample of the shards
    val               `[val]`, from the shards' names and sizes
    tokenizer         the tokenizer's special ids
    sets              `[calibration]`, from those ids and the sets of three files
    document          the choices as TOML, and as lines for the terminal
"""
