"""NumPy's npz archives. Stored members are read in place; compressed ones are inflated to a temporary file."""

import io
import os
import shutil
import struct
import tempfile
import threading
import weakref
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import numpy as np

from cacheoracle.align.options import ReadOptions
from cacheoracle.errors import CacheOracleError
from cacheoracle.formats.limits import MOST_HEADER_BYTES, MOST_INFLATED_BYTES, check_count
from cacheoracle.formats.npy import MOST_HEAD_BYTES, add_array
from cacheoracle.formats.walking import is_ignored, is_litter
from cacheoracle.tensors.dtypes import Array
from cacheoracle.tensors.dump import Dump
from cacheoracle.tensors.sources import TensorFile

_PIECE_BYTES = 1 << 20
_MOST_RATIO = 1032  # that deflate can reach
_LOCAL_HEADER = struct.Struct("<4s22xHH")


def read_npz(path: Path, options: ReadOptions) -> Dump:
    file, dump = TensorFile(path), Dump(str(path), [])
    for member in _members(file):
        name, where = member.filename, f"{path}:{member.filename.removesuffix('.npy')}"
        if name.endswith("/") or is_litter(name) or is_ignored(options.ignore, name, name.removesuffix(".npy")):
            continue
        start = _data_start(file, member, where)
        if member.compress_type == zipfile.ZIP_STORED:
            holder, head = file, file.read(start, min(member.file_size, MOST_HEAD_BYTES)).tobytes()
        else:
            holder = inflated = _Inflated(file, start, member, where)
            start, head = 0, inflated.head()
        add_array(dump, name.removesuffix(".npy"), where, head, holder, start, member.file_size, options)
    return dump


def _members(file: TensorFile) -> list[zipfile.ZipInfo]:
    path = file.path
    try:
        with _Bounded(path) as stream, zipfile.ZipFile(stream) as archive:
            members = archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError, OSError, struct.error) as error:
        raise CacheOracleError(
            f"{path} is no whole zip archive ({error}). If it is cut short, write it again."
        ) from None
    check_count(len(members), path)
    if (total := sum(member.file_size for member in members)) > max(MOST_INFLATED_BYTES, file.size):
        raise CacheOracleError(
            f"{path} inflates to {total:,} bytes; the limit is {MOST_INFLATED_BYTES:,}. Save it uncompressed."
        )
    if sum(member.compress_size for member in members) > file.size:
        raise CacheOracleError(f"The members of {path} overlap or pass its end. Write it again.")
    for member in members:
        name = PurePosixPath(member.filename.replace("\\", "/"))
        if name.is_absolute() or ".." in name.parts:
            raise CacheOracleError(f"{path} has a member {member.filename!r} that points outside it. Write it again.")
    return members


class _Bounded(io.FileIO):
    """A file for `zipfile`, which would read a directory of any size into memory."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size and size > MOST_HEADER_BYTES:
            raise CacheOracleError(
                f"{self.name} claims a directory of {size:,} bytes; the limit is {MOST_HEADER_BYTES:,}."
            )
        return super().read(size)


def _data_start(file: TensorFile, member: zipfile.ZipInfo, where: str) -> int:
    if member.flag_bits & 1 or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise CacheOracleError(f"{where} is encrypted or not compressed with deflate. Save it with numpy.savez.")
    if not 0 <= member.header_offset <= file.size - _LOCAL_HEADER.size:
        raise _damaged(where)
    magic, *lengths = _LOCAL_HEADER.unpack(file.read(member.header_offset, _LOCAL_HEADER.size).tobytes())
    start: int = member.header_offset + _LOCAL_HEADER.size + sum(lengths)
    ratio = 1 if member.compress_type == zipfile.ZIP_STORED else _MOST_RATIO
    if (
        magic != b"PK\3\4"
        or start + member.compress_size > file.size
        or member.file_size > ratio * member.compress_size
    ):
        raise _damaged(where)
    return start


def _damaged(where: str) -> CacheOracleError:
    return CacheOracleError(f"{where} does not match what its archive records of it. It is damaged: write it again.")


class _Spool:
    """One nameless temporary file for all that is inflated, since a dump may have more archives than descriptors."""

    _current: "weakref.ref[_Spool] | None" = None
    lock = threading.Lock()

    def __init__(self) -> None:
        self.stream = tempfile.TemporaryFile()  # noqa: SIM115 (it is closed when its last reader is gone)
        weakref.finalize(self, self.stream.close)

    @classmethod
    def shared(cls) -> "_Spool":
        spool = (cls._current and cls._current()) or cls()
        cls._current = weakref.ref(spool)
        return spool


class _Inflated(TensorFile):
    """A compressed member. Deflate allows no jumps, so the first read inflates all of it to the spool."""

    def __init__(self, archive: TensorFile, start: int, member: zipfile.ZipInfo, where: str) -> None:
        self.path, self.size = archive.path, member.file_size
        self._archive, self._start, self._member, self._where = archive, start, member, where
        self._spooled: tuple[_Spool, int] | None = None

    def head(self) -> bytes:
        head = b""
        for piece in self._pieces(MOST_HEAD_BYTES):
            if len(head := head + piece) >= MOST_HEAD_BYTES:
                break
        return head

    def read(self, offset: int, count: int) -> Array:
        with _Spool.lock:
            spool, start = self._spooled = self._spooled or self._inflate()
            spool.stream.seek(start + offset)
            return np.frombuffer(spool.stream.read(count), np.uint8)

    def _inflate(self) -> tuple[_Spool, int]:
        try:
            if self.size > shutil.disk_usage(tempfile.gettempdir()).free:
                raise OSError("too little space")
            spool = _Spool.shared()
            start = spool.stream.seek(0, os.SEEK_END)
            spool.stream.writelines(self._pieces(_PIECE_BYTES))
            spool.stream.flush()
        except OSError as error:
            raise CacheOracleError(
                f"{self._where} cannot be inflated to {self.size:,} bytes in the temporary folder ({error}). "
                "Point TMPDIR at a larger disk, or save it uncompressed."
            ) from None
        return spool, start

    def _pieces(self, most: int) -> Iterator[bytes]:
        inflater, taken, given, checksum = zlib.decompressobj(-zlib.MAX_WBITS), 0, 0, 0
        while not inflater.eof:
            packed = inflater.unconsumed_tail
            if not packed:
                packed = self._archive.read(
                    self._start + taken, min(most, self._member.compress_size - taken)
                ).tobytes()
                taken += len(packed)
            try:
                piece = inflater.decompress(packed, most)
            except zlib.error:
                raise _damaged(self._where) from None
            given, checksum = given + len(piece), zlib.crc32(piece, checksum)
            if given > self.size or not (packed or piece or inflater.eof):
                raise _damaged(self._where)
            yield piece
        if (given, checksum) != (self.size, self._member.CRC):
            raise _damaged(self._where)
