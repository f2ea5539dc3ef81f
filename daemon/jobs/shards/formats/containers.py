"""Other tools' files that mix tables or metadata with their data. Each is identified and passed over."""

import re

import numpy as np

from shardfeed.daemon.jobs.shards.contents.layout import Format, NotAShardError, ShardFile

_REWRITE = "which must first be written as token shards"
_LITDATA = f"a chunk of litdata, {_REWRITE}"
_MDS = f"a shard of Mosaic's MDS, {_REWRITE}"
_BY_MAGIC = {
    b"LITPKDS": f"a packed chunk of lit-llama or lit-gpt, {_REWRITE}",
    b"\x89HDF\r\n\x1a\n": f"an HDF5 file, {_REWRITE}",
    b"ARROW1\0\0": f"an Arrow table, {_REWRITE}",
    b"PAR1\x15": f"a Parquet table, {_REWRITE}",
    b"PK\x03\x04": "a zip archive, such as `numpy.savez` and `torch.save` write",
    b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46": "a file of `torch.save`",
    b"GGUF": "a GGUF model",
}
_MDS_NAME = re.compile(r".*\.mds(\.\w+)?", re.DOTALL)
_COMPRESSED_LITDATA_NAME = re.compile(r"chunk-\d+-\d+\.zstd(:\d+)?\.bin")
_TELLING_OFFSETS = 32
"""The number of rising values that proves a table of offsets. The ids of a text never rise for so long."""


def _recognise(file: ShardFile) -> None:
    start = file.read_bytes(0, 4 * (1 + _TELLING_OFFSETS))
    for magic, what in _BY_MAGIC.items():
        if start.startswith(magic):
            raise NotAShardError(what)
    if _MDS_NAME.fullmatch(file.path.name):
        raise NotAShardError(_MDS)
    if _COMPRESSED_LITDATA_NAME.fullmatch(file.path.name):
        raise NotAShardError(_LITDATA)
    if container := _by_table_of_offsets(file, start):
        raise NotAShardError(container)


def _by_table_of_offsets(file: ShardFile, start: bytes) -> str | None:
    """Return what the file is, if it begins with the table of litdata or of MDS.

    Both tools write a count, the offset of each item, and the file's size. MDS then has JSON.
    """
    if len(start) < 12:
        return None
    count, *offsets = np.frombuffer(start, "<u4", len(start) // 4).tolist()
    offsets, table_end = offsets[: count + 1], 4 * (count + 2)
    # A long table is recognised without its last entry, so a half-copied chunk is recognised too.
    is_telling = len(offsets) == _TELLING_OFFSETS or offsets[-1] == file.size
    if not (count and is_telling and offsets == sorted(offsets)):
        return None
    if offsets[0] == table_end:
        return _LITDATA
    has_json = offsets[0] > table_end and file.read_bytes(table_end, table_end + 2) == b'{"'
    return _MDS if has_json else None


FORMAT = Format(priority=30, recognise=_recognise)
