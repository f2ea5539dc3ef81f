"""Compiling calibration sets into snapshots.

When a set's files change, a builder first finds out what they hold (`contents`). From that, the job
decides whether the three belong together (`landing`). If they do, a builder compiles them
(`compile`): it removes any padding from the lines, frames them, and normalises the embeddings.
What streams and `status` are told of a set follows from its `SetState`.
"""
