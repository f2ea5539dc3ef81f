"""Writers of each shard format. Each returns the files of one shard, by name."""

import gzip
import io
import struct
from itertools import pairwise

import numpy as np

from tests.support.root import SEP, flat

_MEGATRON_CODES = {"u1": 1, "i1": 2, "<i2": 3, "<i4": 4, "<i8": 5, "<f8": 6, "<u2": 8}
_FAIRSEQ_CODES = {"<u2": 8, "<u4": 9}


def raw(docs, dtype="<u2", name="a.bin"):
    return {name: np.array(flat(docs), dtype).tobytes()}


def llmc(docs, dtype="<u2", tokens=None):
    tokens = flat(docs) if tokens is None else tokens
    header = np.zeros(256, "<i4")
    header[:3] = (*{"<u2": (20240520, 1), "<u4": (20240801, 7)}[dtype], len(tokens))
    return {"a.bin": header.tobytes() + np.array(tokens, dtype).tobytes()}


def npy(docs, dtype="<u2", name="a.npy"):
    file = io.BytesIO()
    np.save(file, np.array(flat(docs), dtype))
    return {name: file.getvalue()}


def megatron_index(lengths, bounds, dtype="<u2", offsets=None):
    if offsets is None:
        offsets = np.cumsum([0, *lengths[:-1]]) * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack(
        "<QBQQ", 1, _MEGATRON_CODES[dtype], len(lengths), len(bounds)
    )
    columns = np.array(lengths, "<i4"), np.array(offsets, "<i8"), np.array(bounds, "<i8")
    return header + b"".join(column.tobytes() for column in columns)


def megatron(docs, dtype="<u2", ending=(SEP,), sentences=False, bounds=None):
    sequences, true_bounds = [], [0]
    for doc in docs:
        whole = [*doc, *ending]
        sequences += [whole[:1], whole[1:]] if sentences else [whole]
        true_bounds.append(len(sequences))
    tokens = np.array([token for sequence in sequences for token in sequence], dtype)
    return {
        "a.bin": tokens.tobytes(),
        "a.idx": megatron_index(list(map(len, sequences)), bounds or true_bounds, dtype),
    }


def fairseq(docs, dtype="<u2"):
    lengths = np.array([len(doc) + 1 for doc in docs], "<i4")
    offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQ", 1, _FAIRSEQ_CODES[dtype], len(docs))
    return {**raw(docs, dtype), "a.idx": header + lengths.tobytes() + offsets.tobytes()}


def datatrove(docs, dtype="<u2", metadata="gpt2|{width}\n1000\n1.0 kT", name="a.ds", chunk=None):
    ends = np.cumsum([len(doc) + 1 for doc in docs])
    if chunk:
        ends = np.array([*range(chunk, ends[-1], chunk), ends[-1]])
    files = {**raw(docs, dtype, name), f"{name}.index": ends.astype("<u8").tobytes()}
    if metadata:
        files[f"{name}.metadata"] = metadata.format(width=np.dtype(dtype).itemsize).encode()
    return files


def olmo(docs, dtype="<u2", mask=None):
    ends = np.cumsum([len(doc) + 1 for doc in docs]).tolist()
    rows = "".join(f"{start},{end}\n" for start, end in pairwise([0, *ends]))
    files = raw(docs, dtype, "token_ids_part_0000.npy")
    files["token_ids_part_0000.csv.gz"] = gzip.compress(rows.encode())
    return files if mask is None else files | {"labels_mask_part_0000.npy": mask.tobytes()}


def neox(docs, mask, label_dtype="<i4"):
    """A dataset of GPT-NeoX, and the second one that holds its labels."""
    ends = np.cumsum([len(doc) + 1 for doc in docs])
    labels = np.split(np.where(mask, flat(docs), -100), ends[:-1])
    datasets = {
        "chat_document": megatron(docs),
        "chat_label_document": megatron(labels, label_dtype, ()),
    }
    return {
        stem + name[1:]: data for stem, files in datasets.items() for name, data in files.items()
    }


def put(root, files):
    for name, data in files.items():
        root.land(f"tokenized/{name}", data)
