"""`shardfeed inspect`. It says what a data root or a single file holds, and needs no daemon.

root         brings a root's index up to date, and counts what is in it
root_view    those counts as people read them
files        a shard, a val.bin or a BPE table
tokenizers   a tokenizer or an encoder file
"""
