"""The job that exports a tokenizer's BPE table, tokenizer.bpe.bin, for inference in C.

When the tokenizer's files change, `job` has a builder run `export`. That reads the files (`source`),
loads them (`loader`), builds the table and checks it against the tokenizer (`table`). The job then puts
the table in place. A SentencePiece model is first converted by `sentencepiece_model`.

The export also stores the tokenizer's **pipeline**: its tokenizer.json, with the added tokens of its
configuration. The encoder job compiles the encoder file from that. A tokenizer's **steps** are the
members of its normalizer, its pre-tokenizer and its decoder, such as `NFC` or `ByteLevel`.

    spelling       how a token's string stands for bytes
    alterations    the warning that transformers gives other ids than tokenizer.json does
    sample_texts   the texts on which two tokenizers are compared

In this package and the encoder's, a `description` is a parsed tokenizer.json, and a `backend` is a
`tokenizers.Tokenizer`. That library and transformers are imported only inside functions, because the
supervisor imports these modules too.
"""
