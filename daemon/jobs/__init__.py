"""The jobs. Each keeps one kind of result in step with its input files.

    shards        surveys the token shards, and makes val.bin and the corpus from them
    bpe           exports the BPE table from a tokenizer
    encoder       compiles the encoder file from the tokenizer that the BPE job has stored
    calibration   compiles each calibration set into a snapshot
    retention     checks the store for damage, and removes the objects that have expired

A job is a subclass of `Job`, and a line in `registry.py`. Its `reconcile` runs in the supervisor, and
only decides what to build. The functions that it names in its tasks run in a builder, and they alone
read users' files. `daemon/build` explains how the two halves work together.
"""
