"""What can be learned from the bytes of one shard. The survey, `init` and `inspect` all use this.

Nearly every function here takes an open `ShardFile` and the `ShardLayout` that its format gave it.
Most read only a few blocks, so a survey costs about the same however large the shard is. An **index**
always means the companion file that lists where a shard's documents begin and end.

    layout               the open file, its layout, and the interface that a format implements
    head                 the shard's first documents
    separators           which id separates the documents
    separator_position   whether that id comes before each document or after it
    guesses              whether the token width is right, and whether the shard is finished
    lookalikes           whether the file is a loss mask or an array of floats instead
"""
