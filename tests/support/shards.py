"""Writers of each shard format. Each returns the files of one shard, by name."""

import io
import struct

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


def put(root, files):
    for name, data in files.items():
        root.land(f"tokenized/{name}", data)
