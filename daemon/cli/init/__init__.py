"""`shardfeed init`, which writes a first shardfeed.toml from what the shards and the tokenizer show.

Each module looks at one kind of evidence, and yields a **choice** for each key that it has a view on:
a value, the evidence for it in words, and whether the user should check it.

    command     gathers the choices, and writes the file
    folder      finds the shards
    shards      `[shards]`, from a sample of the shards
    val         `[val]`, from the shards' names and sizes
    tokenizer   `[calibration]`, from the tokenizer's special ids
    sets        what the calibration sets show about the tokenizer that made them
    document    the choices as TOML, and as lines for the terminal
"""
