"""The job that compiles the encoder file, tokenizer.enc.bin: a whole tokenizer, as data for a reader in C.

docs/4-reference/encoder-file.md specifies the file.

The file holds a list of **steps**, the model, and the bytes that each id
decodes to. A text is the first **piece**. Each step in turn makes pieces of each piece, and the model then
encodes each piece by itself. There are only five kinds of step. The steps of a tokenizer.json, such as
`Metaspace` or `Digits`, are expressed in those five, or refused with `CannotHoldError`.

The input is the **pipeline** that the BPE job stored: the tokenizer.json, with its added tokens, that the
table was made from. When that changes, `job` has a builder run `export`. That compiles the file
(`compiler`), and publishes it only if the Python `reader` gives the tokenizer's ids with it (`check`).

    layout         the file's fields, and how they are packed
    steps          the added tokens, the normalizer and the pre-tokenizer, as the file's steps
    model          the tables of words and of merges, which are built by `hash_tables`
    decoder        the bytes that each id decodes to
    regex_syntax   a pattern as a tree, which `dfa` compiles
    unicode_data   letters, digits and normal forms, as the tokenizers library has them

To support another step of tokenizer.json, add a case to `steps`, and raise `REVISION` in `export`. Only a
sixth kind of step needs both readers, the specification, and a new version of the format.
"""
