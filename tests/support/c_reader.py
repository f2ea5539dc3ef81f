"""The C reader, compiled, and called through ctypes."""

import atexit
import ctypes
import functools
import shutil
import subprocess
import tempfile
from array import array
from ctypes import POINTER, byref, c_char_p, c_size_t, c_ssize_t, c_uint, c_uint32, c_void_p

import pytest

from tests.support.repository import REPOSITORY

SOURCES = REPOSITORY / "clients" / "c"
STRICT = "-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror"
ADD_BOS, ADD_EOS, PLAIN_TEXT, SKIP_SPECIAL = 1, 2, 4, 8
ERRORS = ["BAD_FILE", "NEWER_FILE", "NO_ROOM", "NO_WORK", "BAD_TEXT", "BAD_ID"]
_GUARD = b"\xa5" * 32


class ReaderError(Exception):
    """An error of the C reader. The message is its name, less `SF_BPE_`."""


def run_compiler(*arguments, compiler="gcc"):
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    result = subprocess.run([compiler, *map(str, arguments)], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


@functools.cache
def library():
    folder = tempfile.mkdtemp(prefix="shardfeed-c-")
    atexit.register(shutil.rmtree, folder)
    built = f"{folder}/reader.so"
    run_compiler(*STRICT, "-O2", "-shared", "-fPIC", SOURCES / "shardfeed_bpe.c", "-o", built)
    loaded, span = ctypes.CDLL(built), (c_void_p, c_size_t)
    for name, result, arguments in [
        ("open", ctypes.c_int, span),
        ("work_size", c_size_t, [c_size_t]),
        ("encode", c_ssize_t, [*span, *span, *span, c_uint]),
        ("decode", c_ssize_t, [*span, *span, c_uint]),
        ("token", c_ssize_t, [c_uint32, POINTER(c_char_p)]),
    ]:
        function = getattr(loaded, f"sf_bpe_{name}")
        function.restype, function.argtypes = result, [c_void_p, *arguments]
    return loaded


def _checked(result):
    if result < 0:
        raise ReaderError(ERRORS[-result - 1])
    return result


class _Guarded:
    """Room that is followed by bytes which nothing may write to."""

    def __init__(self, size):
        self.size, self.room = size, bytearray(size + len(_GUARD))
        self.room[size:] = _GUARD
        self.start = byref(ctypes.c_char.from_buffer(self.room))

    def assert_intact(self):
        assert self.room[self.size :] == _GUARD


class CReader:
    def __init__(self, data):
        self._data, self.handle = data, (ctypes.c_uint64 * 512)()
        _checked(library().sf_bpe_open(self.handle, data, len(data)))
        self.token_count, self.bos, self.eos = ctypes.cast(self.handle, POINTER(c_uint32))[:3]

    def work_size(self, text_size):
        return library().sf_bpe_work_size(self.handle, text_size)

    def encode(self, text, flags=0, capacity=None, work_size=None):
        data = text if isinstance(text, bytes) else text.encode()
        capacity = 12 * len(data) + 16 if capacity is None else capacity
        work = _Guarded(self.work_size(len(data)) if work_size is None else work_size)
        ids = _Guarded(4 * capacity)
        count = library().sf_bpe_encode(
            self.handle, data, len(data), ids.start, capacity, work.start, work.size, flags
        )
        ids.assert_intact()
        work.assert_intact()
        return array("I", ids.room[: 4 * _checked(count)]).tolist()

    def decode(self, ids, flags=0, capacity=None):
        text = _Guarded(520 * len(ids) if capacity is None else capacity)
        packed = array("I", ids).tobytes()
        size = library().sf_bpe_decode(self.handle, packed, len(ids), text.start, text.size, flags)
        text.assert_intact()
        return bytes(text.room[: _checked(size)])

    def token(self, id_):
        start = c_char_p()
        size = _checked(library().sf_bpe_token(self.handle, id_, byref(start)))
        return ctypes.string_at(start, size)
