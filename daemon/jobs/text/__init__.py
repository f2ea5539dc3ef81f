"""The text job, which turns each file in `text.dir` into a shard. `shardfeed tokenize` does the same.

Beside each such shard lies its **receipt**, a hidden file that says what it was made from and with which
tokenizer. So the daemon and any number of commands, on any host, can tell what is done and whose a shard
is, with no state folder in common.

    names         which files are text, and what their shards are called
    recipe        what the configuration says about text
    job           decides which files to tokenize, and keeps the results; it runs in the supervisor
    task          makes one file's shard, unless its receipt shows that this is done
    documents     a file's records as ids and loss masks
    shard_files   writes those in Megatron's format, and puts the files in place
    receipt       the receipts, and the search for those of another tokenizer
"""
