"""Reads the members of a zip archive. A stored one is read in place, and a compressed one from a temporary file."""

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
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

import numpy as np

from cacheoracle.errors import CacheOracleError
from cacheoracle.formats.limits import MOST_HEADER_BYTES, MOST_INFLATED_BYTES, check_count
from cacheoracle.tensors.dtypes import Array
from cacheoracle.tensors.sources import TensorFile

_LOCAL_HEADER = struct.Struct("<26xHH")  # it ends with the lengths of the name and the extra field
_ZIP_ERRORS = zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError, EOFError, struct.error, zlib.error


class Archive:
    def __init__(self, path: Path) -> None:
        self.file = TensorFile(path)
        try:
            self._zip = zipfile.ZipFile(_Stream(self.file))
        except _ZIP_ERRORS as error:
            raise CacheOracleError(
                f"{path} is no whole zip archive ({error}). If it is cut short, write it again."
            ) from None
        self.members = self._zip.infolist()
        check_count(len(self.members), path)
        if (total := sum(member.file_size for member in self.members)) > max(MOST_INFLATED_BYTES, self.file.size):
            raise CacheOracleError(
                f"{path} inflates to {total:,} bytes; the limit is {MOST_INFLATED_BYTES:,}. Save it uncompressed."
            )
        if sum(member.compress_size for member in self.members) > self.file.size:
            raise CacheOracleError(f"The members of {path} overlap or pass its end. Write it again.")
        for member in self.members:
            name = PurePosixPath(member.filename.replace("\\", "/"))
            if name.is_absolute() or ".." in name.parts:
                raise CacheOracleError(f"{path} has a member {member.filename!r} outside it. Write it again.")

    @contextmanager
    def open(self, member: zipfile.ZipInfo) -> Iterator[io.BufferedIOBase]:
        where = f"{self.file.path}:{member.filename}"
        if member.flag_bits & 1 or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise CacheOracleError(f"{where} is encrypted or not compressed with deflate. Save it uncompressed.")
        try:
            with self._zip.open(member) as stream:
                yield stream  # type: ignore[misc]
        except _ZIP_ERRORS as error:
            raise CacheOracleError(f"{where} is damaged ({error}). Write it again.") from None

    def locate(self, member: zipfile.ZipInfo) -> tuple[TensorFile, int]:
        """Return a file that holds the member's bytes, and the offset at which they start."""
        with self.open(member):
            if member.compress_type != zipfile.ZIP_STORED:
                return _Inflated(self, member), 0
            lengths = _LOCAL_HEADER.unpack(self.file.read(member.header_offset, _LOCAL_HEADER.size).tobytes())
            start = member.header_offset + _LOCAL_HEADER.size + sum(lengths)
            if member.file_size != member.compress_size or start + member.file_size > self.file.size:
                raise EOFError("it passes the end of the archive")
            return self.file, start


class _Stream(io.RawIOBase):
    """This lets `zipfile` read without holding a descriptor, since a dump may have more archives than descriptors."""

    def __init__(self, file: TensorFile) -> None:
        self._file, self._at = file, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._at = min(max((0, self._at, self._file.size)[whence] + offset, 0), self._file.size)
        return self._at

    def read(self, size: int = -1, /) -> bytes:
        left = self._file.size - self._at
        count = left if size < 0 else min(size, left)
        if count > MOST_HEADER_BYTES:  # zipfile would read a directory of any size into memory
            raise ValueError(f"its directory has {count:,} bytes; the limit is {MOST_HEADER_BYTES:,}")
        self._at += count
        return self._file.read(self._at - count, count).tobytes()


class _Spool:
    """All inflated members share one nameless temporary file, which is closed when its last reader is gone."""

    current: "weakref.ref[_Spool] | None" = None
    lock = threading.Lock()

    def __init__(self) -> None:
        self.stream = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.stream.close)
        _Spool.current = weakref.ref(self)


class _Inflated(TensorFile):
    """Deflate allows no jumps, so the first read inflates the whole member to the spool."""

    def __init__(self, archive: Archive, member: zipfile.ZipInfo) -> None:
        self.path, self.size = archive.file.path, member.file_size
        self._archive, self._member = archive, member
        self._spooled: tuple[_Spool, int] | None = None

    def read(self, offset: int, count: int) -> Array:
        with _Spool.lock:
            spool, start = self._spooled = self._spooled or self._inflate()
            spool.stream.seek(start + offset)
            return np.frombuffer(spool.stream.read(count), np.uint8)

    def _inflate(self) -> tuple[_Spool, int]:
        try:
            if self.size > shutil.disk_usage(tempfile.gettempdir()).free:
                raise OSError("too little space")
            spool = (_Spool.current and _Spool.current()) or _Spool()
            start = spool.stream.seek(0, os.SEEK_END)
            with self._archive.open(self._member) as stream:
                shutil.copyfileobj(stream, spool.stream, 1 << 20)
                if spool.stream.tell() - start != self.size:
                    raise EOFError("it ends early")
        except OSError as error:
            raise CacheOracleError(
                f"{self.path}:{self._member.filename} cannot be inflated to {self.size:,} bytes in the temporary "
                f"folder ({error}). Point TMPDIR at a larger disk, or save it uncompressed."
            ) from None
        return spool, start
