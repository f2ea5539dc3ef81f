"""The root's tokenizer: how it is watched and loaded, and how it turns text into ids.

The BPE table, the encoder file, the shards that are made from text, and the sets in parts all follow one
**pipeline**: the tokenizer's tokenizer.json, with the added tokens of its configuration. A tokenizer's
**steps** are the members of its normalizer, pre-tokenizer and decoder, such as `NFC` or `ByteLevel`.

    source                which files are the tokenizer's, and how they are read or downloaded
    loader                loads them; `sentencepiece_model` first converts a SentencePiece model
    pipeline              the pipeline, as it is stored
    alterations           the warning that transformers gives other ids than tokenizer.json does
    sample_texts          the texts on which two tokenizers are compared
    encoding              texts to ids, by tokenizers or by the faster encoder of the extra `fast`
    chat                  conversations to ids and loss masks
    root_tokenizer        all of that for one builder, with the tokenizer's identity
    job                   watches the files for the jobs that tokenize

In this package, and in those of the table and the encoder file, a `description` is a parsed tokenizer.json,
and a `backend` is a `tokenizers.Tokenizer`. That library and transformers are imported only inside
functions, because the supervisor imports these modules too.
"""
