"""Reads NumPy's npy and npz files. NumPy's own reader loads whole arrays and has no bfloat16, so this streams them."""

import ast
import math
import re
import warnings
from pathlib import Path
from typing import Any

from cacheoracle.errors import CacheOracleError
from cacheoracle.formats.limits import MOST_NPY_HEADER_BYTES, checked_shape
from cacheoracle.formats.readers import FileOptions, is_ignored, is_litter
from cacheoracle.tensors.dtypes import BFLOAT16, BOOL, FLOAT8_E5M2, DType, find_dtype
from cacheoracle.tensors.dump import Dump, Tensor
from cacheoracle.tensors.sources import InFile, Source, TensorFile
from cacheoracle.tensors.views import Transposed

MAGIC = b"\x93NUMPY"
_MOST_HEAD_BYTES = 12 + MOST_NPY_HEADER_BYTES
_OPAQUE_NOTE = "Opaque 2-byte elements in npy data were read as bfloat16. If they are not, pass --dtype."


def read_npy(path: Path, options: FileOptions) -> Dump:
    file = TensorFile(path)
    dump = Dump(str(path), [])
    _add_array(
        dump, "", str(path), file.read(0, min(file.size, _MOST_HEAD_BYTES)).tobytes(), file, 0, file.size, options
    )
    return dump


def read_npz(path: Path, options: FileOptions) -> Dump:
    from cacheoracle.formats.archive import Archive  # zipfile is slow to import

    archive, dump = Archive(path), Dump(str(path), [])
    for member in archive.members:
        name = member.filename.removesuffix(".npy")
        if name.endswith("/") or is_litter(name) or is_ignored(options.ignore, member.filename, name):
            continue
        with archive.open(member) as stream:
            head = stream.read(_MOST_HEAD_BYTES)
        _add_array(dump, name, f"{path}:{name}", head, *archive.locate(member), member.file_size, options)
    return dump


def _add_array(
    dump: Dump, name: str, where: str, head: bytes, file: TensorFile, start: int, size: int, options: FileOptions
) -> None:
    """Add the npy data that takes `size` bytes of `file` from `start`, and that begins with `head`."""
    header, header_end = _header(head, where)
    dtype = _dtype(header["descr"], where, options)
    shape = checked_shape(header["shape"], where)
    if (needed := header_end + math.prod(shape) * dtype.size) != size:
        fault = "It is probably cut short" if size < needed else "The rest belongs to no array"
        raise CacheOracleError(
            f"{where} has {size:,} bytes, but its header describes {needed:,} ({dtype} {list(shape)}). "
            f"{fault}: write it again."
        )
    stored = shape[::-1] if header["fortran_order"] else shape
    source: Source = InFile(file, start + header_end, dtype, stored, big_endian=header["descr"].startswith(">"))
    if header["fortran_order"] and len(shape) > 1:
        source = Transposed(source, range(len(shape))[::-1])
    dump.tensors.append(Tensor(name, dtype, shape, source, origin=where))
    if "V" in header["descr"] and dtype != options.dtype and _OPAQUE_NOTE not in dump.notes:
        dump.notes.append(_OPAQUE_NOTE)


def _header(head: bytes, where: str) -> tuple[dict[str, Any], int]:
    if not head.startswith(MAGIC) or len(head) < 10:
        raise CacheOracleError(
            f"{where} does not start as npy data does. If it is bare elements, name it by their dtype, as in .f32."
        )
    if head[6:8] not in (b"\1\0", b"\2\0", b"\3\0"):
        raise CacheOracleError(f"{where} is npy version {head[6]}.{head[7]}; versions 1.0, 2.0 and 3.0 are read.")
    start = 10 if head[6] == 1 else 12
    length = int.from_bytes(head[8:start], "little")
    if length > MOST_NPY_HEADER_BYTES:
        raise CacheOracleError(f"{where} claims a header of {length:,} bytes; the limit is {MOST_NPY_HEADER_BYTES:,}.")
    try:
        with warnings.catch_warnings(action="ignore"):
            header = ast.literal_eval(head[start : start + length].decode().strip())
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        header = None
    if not (
        isinstance(header, dict)
        and header.keys() == {"descr", "fortran_order", "shape"}
        and isinstance(header["fortran_order"], bool)
    ):
        raise CacheOracleError(f"{where} has no valid npy header. It may be cut short or damaged: write it again.")
    return header, start + length


def _dtype(descr: object, where: str, options: FileOptions) -> DType:
    if isinstance(descr, str) and "O" in descr:
        raise CacheOracleError(
            f"{where} holds pickled Python objects, which are never loaded. Save an array of numbers instead."
        )
    match = re.fullmatch(r"[<>|=]?([fiubV])([1248])", descr) if isinstance(descr, str) else None
    kind, size = (match[1], int(match[2])) if match else ("", 0)
    if kind == "V":
        if options.dtype is not None and options.dtype.size == size:
            return options.dtype
        if size == BFLOAT16.size:
            return BFLOAT16
        raise CacheOracleError(f"{where} holds opaque {size}-byte elements. Say what they are with --dtype.")
    special = {("b", 1): BOOL, ("f", 1): FLOAT8_E5M2}  # ml_dtypes writes its float8_e5m2 as f1
    if dtype := special.get((kind, size)) or find_dtype(f"{kind}{8 * size}"):
        return dtype
    raise CacheOracleError(f"{where} has the dtype {descr!r:.80}, which is not read. Save floats, integers or bools.")
