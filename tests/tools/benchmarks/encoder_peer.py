"""One library encodes the texts on one thread, once for each line that it reads."""

import json
import os
import sys
import time
from pathlib import Path

os.environ |= {"TOKENIZERS_PARALLELISM": "false", "RAYON_NUM_THREADS": "1"}


def tokenizers_encoder(job):
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(job["tokenizer"])
    if hasattr(tokenizer, "compile"):  # from 1.0 on
        tokenizer = tokenizer.compile()
    return tokenizers.__version__, lambda text: tokenizer.encode(text, add_special_tokens=False)


def tiktoken_encoder(job):
    """It has no NFC and no runs of spaces to cut out, so it does less, and its ids differ."""
    import tiktoken
    from tiktoken_ext.openai_public import r50k_pat_str

    from shardfeed.daemon.jobs.bpe.spelling import byte_level_bytes

    vocabulary = json.loads(Path(job["tokenizer"]).read_bytes())["model"]["vocab"]
    ranks = {byte_level_bytes(token): id_ for token, id_ in vocabulary.items()}
    encoding = tiktoken.Encoding("", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={})
    return tiktoken.__version__, encoding.encode_ordinary


def main(job):
    sys.path[:0] = job["path"]
    try:
        version, encode = {"tokenizers": tokenizers_encoder, "tiktoken": tiktoken_encoder}[
            job["library"]
        ](job)
    except ModuleNotFoundError:
        version = None
    print(json.dumps(version), flush=True)
    texts = json.loads(Path(job["texts"]).read_bytes())
    for _ in sys.stdin:
        started = time.process_time()
        for text in texts:
            encode(text)
        print(time.process_time() - started, flush=True)


main(json.loads(sys.argv[1]))
