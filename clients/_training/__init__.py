"""The private parts of `StreamTrainer`, for transformers, and of `StreamDataModule`, for Lightning.

Both adapters take functions in place of streams, and call them once the framework knows the ranks. Both
read all the batches of an optimizer step before they train on the first, so that each batch's weight can
be its share of the whole step. Both keep the stream's state as of the last optimizer step. That is the
state that goes into a checkpoint, since gradients are not saved.

A **target** is a token that the model must predict. A row is **packed** if it holds several documents
that must not see each other. A **probe** is a made-up batch that tests whether they do.

    factory            opening a user's streams, and checking them

    losses             transformers: a batch as a model's keywords, and the loss over its targets
    packing            transformers: keeping packed documents apart, and probing that the model does
    evaluation         transformers: evaluating a stream, with a loss for each source
    progress           transformers: the stream's epoch, its end, and its state in a checkpoint

    lightning_loader   Lightning: handing out training batches, and tracking which were trained on
    lightning_batches  Lightning: keeping `batch.info` on the copies that Lightning makes
"""
