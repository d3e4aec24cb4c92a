"""Files of bare elements. The extension gives the dtype; the shape comes from a flag or from the counterpart."""

from pathlib import Path

from cacheoracle.errors import CacheOracleError
from cacheoracle.formats.options import ReadOptions
from cacheoracle.tensors.dtypes import find_dtype
from cacheoracle.tensors.dump import Tensor
from cacheoracle.tensors.sources import InFile, TensorFile
from cacheoracle.tensors.views import Reshaped


def read_headerless(path: Path, options: ReadOptions) -> Tensor:
    file = TensorFile(path)
    dtype = find_dtype(path.suffix[1:]) or options.dtype
    if dtype is None:
        raise CacheOracleError(f"{path} has no header, and its extension names no dtype. Pass --dtype.")
    count, rest = divmod(file.size, dtype.size)
    if rest or not count:
        raise CacheOracleError(
            f"{path} has {file.size:,} bytes, which is no positive whole number of {dtype} values. "
            "It is probably cut short: write it again."
        )
    source = InFile(file, 0, dtype, (count,))
    flat = Tensor(path.stem, dtype, (count,), source, origin=str(path), details={"shapeless": True})
    return flat if options.shape is None else shaped(flat, options.shape)


def shaped(flat: Tensor, shape: tuple[int, ...]) -> Tensor:
    tensor = flat.viewed(Reshaped(flat.data, shape), details={})
    if tensor.size != flat.size:
        raise CacheOracleError(
            f"{flat.origin} holds {flat.size:,} {flat.dtype} values, but the shape {list(shape)} has {tensor.size:,}. "
            "Correct --shape, or write the file again."
        )
    return tensor
