"""The job that exports a tokenizer's BPE table, tokenizer.bpe.bin, for inference in C.

When the tokenizer's files change, `job` has a builder run `export`. That loads them, by
`daemon/jobs/tokenizer`, and then builds the table and checks it against the tokenizer (`table`). The job
then puts the table in place. `spelling` says how a token's string stands for bytes.

The export also stores the tokenizer's pipeline, from which the encoder job compiles the encoder file.
"""
