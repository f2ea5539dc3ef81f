"""The private parts of `StreamTrainer` and `StreamDataModule`.

Both adapters open their streams through a `factory`, once the ranks are known. Both read all batches
of an optimizer step before they train on the first, so that each batch can be given its share of the
step as its weight. Both keep the stream's position as of the last optimizer step, which is what a
checkpoint holds.

For transformers, `inputs` turns a batch into a model's keywords, `packing` keeps documents apart,
`tracing` looks into a subclass's loss for it, `losses` scores the targets, `evaluation` and `scores` run
an evaluation, and `progress` follows the stream. For Lightning, `feed` hands out the batches and follows
the stream, and `lasting_info` gives their copies the `info`.
"""
