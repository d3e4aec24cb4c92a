"""Reads files of bare elements. The extension gives the dtype, and a flag or the counterpart gives the shape."""

import re
from pathlib import Path

from cacheoracle.errors import CacheOracleError
from cacheoracle.formats.readers import PLAIN_EXTENSIONS, FileOptions
from cacheoracle.tensors.dtypes import UINT8, DType, find_dtype
from cacheoracle.tensors.dump import Dump, Tensor
from cacheoracle.tensors.hints import Hints
from cacheoracle.tensors.sources import InFile, TensorFile


def read_headerless(path: Path, options: FileOptions) -> Dump:
    file, stated = TensorFile(path), _stated_dtype(path)
    dtype = stated or options.dtype or UINT8
    count, rest = divmod(file.size - options.skip, dtype.size)
    if rest or count <= 0:
        skipped = f" less the {options.skip:,} of --skip" if options.skip else ""
        raise CacheOracleError(
            f"{path} has {file.size:,} bytes{skipped}, which is no positive whole number of {dtype} values. "
            "It is probably cut short: write it again. If it starts with a header, give its size with --skip."
        )
    source = InFile(file, options.skip, dtype, (count,))
    hints = Hints(headerless=True, shapeless=True, untyped=not (stated or options.dtype))
    return Dump(str(path), [Tensor("", dtype, (count,), source, origin=str(path), hints=hints)])


def _stated_dtype(path: Path) -> DType | None:
    """The dtype is the extension, or the word before a plain one, as in `k0.bf16.bin` and `k0_f16.raw`."""
    if path.suffix.lower() in PLAIN_EXTENSIONS:
        word = re.split(r"[-_.]", path.stem)[-1]
        return find_dtype(word) if word != path.stem else None
    return find_dtype(path.suffix[1:])
