"""Reading the files that people keep their text in, a piece at a time.

A **record** is one line of a JSONL file, one row of a table, or the whole of a plain text file.

    names    what a file's name says that it holds
    reader   the records of any such file
    lines    JSONL and plain text, compressed or not
    tables   Parquet and Arrow
    limits   the limits on a record and on a compressed file

pyarrow is imported only inside functions, because the supervisor imports these modules too.
"""
