"""Text, tables and tokenizers as people save them, and reading back the shards that are made of them."""

import io
import json
import struct
from itertools import pairwise

import numpy as np
import pyarrow as pa
from pyarrow import parquet as pq

from tests.support import tokenizers
from tests.support.root import SEP

TEXTS = [f"hello world {number}, the naïve fox\n世界 " * (1 + number % 5) for number in range(40)]
CHATML = (
    "{% for m in messages %}<bos>{{ m.role }}\n{{ m.content }}<eos>\n{% endfor %}"
    "{% if add_generation_prompt %}<bos>assistant\n{% endif %}"
)


def jsonl(records):
    return "".join(json.dumps(one, ensure_ascii=False) + "\n" for one in records).encode()


def of_texts(texts=TEXTS, column="text"):
    return [{column: text} for text in texts]


def parquet(columns, **options):
    pq.write_table(pa.table(columns), file := io.BytesIO(), **options)
    return file.getvalue()


def arrow(columns, writer=pa.ipc.new_stream):
    table = pa.table(columns)
    with writer(file := io.BytesIO(), table.schema) as stream:
        stream.write_table(table, max_chunksize=7)
    return file.getvalue()


def compressed(data, codec):
    return pa.compress(data, codec, asbytes=True)


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def with_tokenizer(root, tokenizer=None, template=CHATML, **config):
    """Save a small tokenizer in the root, set the separator, and return a function from text to ids."""
    tokenizer = tokenizers.save(root, tokenizer or tokenizers.byte_level())
    config |= {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    root.land("tokenizer/tokenizer_config.json", json.dumps(config).encode())
    root.configure(shards={"separator": SEP})
    tokenizer.encode_special_tokens = True
    return lambda text: tokenizer.encode(text, add_special_tokens=False).ids


def with_hubs_tokenizer(root, name):
    """Save a tokenizer of the hub in the root, and return it as transformers loads it."""
    from transformers import AutoTokenizer

    tokenizers.require_hub(name)
    (tokenizer := AutoTokenizer.from_pretrained(name)).save_pretrained(root / "tokenizer")
    return tokenizer


def documents_in(root, text):
    """Return the ids of each document in a text's shard, going by its index."""
    index = (root / f"tokenized/{text}.idx").read_bytes()
    code, count = struct.unpack_from("<BQ", index, 17)
    ids = np.fromfile(root / f"tokenized/{text}.bin", {8: "<u2", 4: "<i4"}[code]).tolist()
    ends = np.cumsum(np.frombuffer(index, "<i4", count, 34)).tolist()
    assert ends[-1] == len(ids)
    return [ids[start:stop] for start, stop in pairwise([0, *ends])]


def mask_in(root, text):
    return np.fromfile(root / f"tokenized/{text}.bin.loss", bool).tolist()
