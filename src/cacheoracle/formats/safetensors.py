"""Reads and writes safetensors in pieces. The library wants whole tensors in memory, and has no NumPy bfloat16."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np

from cacheoracle.errors import CacheOracleError
from cacheoracle.files import parse_json
from cacheoracle.formats.limits import MOST_HEADER_BYTES, check_count, checked_shape
from cacheoracle.formats.rare_dtypes import RARE_BITS, rare_quantization, rare_source
from cacheoracle.formats.readers import FileOptions
from cacheoracle.tensors.dtypes import DTYPES
from cacheoracle.tensors.dump import Dump, Tensor
from cacheoracle.tensors.sources import InFile, TensorFile

_BY_CODE = {dtype.code: dtype for dtype in DTYPES.values()}


def read_dump_file(path: Path, options: FileOptions) -> Dump:
    """Read a foreign file, which holds either named tensors or a prompt cache of mlx-lm."""
    tensors, metadata = read_safetensors(path)
    classes = metadata.get("2.0") or ("2.0" in metadata and metadata.get("1.0"))
    if classes and all(re.match(r"[0-9]+(\.|$)|__mlx_lm_state_", tensor.name) for tensor in tensors):
        from cacheoracle.formats.mlx_lm.reader import read_prompt_cache

        return read_prompt_cache(path, tensors, metadata)
    staged = [replace(tensor, stage=metadata.get("stage") or None) for tensor in tensors]
    # A probe's bytes are its input's own, so it stays marked even without its manifest.
    kind = "probe" if metadata.get("kind") == "probe" else "foreign"
    return Dump(str(path), staged, kind, run_id=metadata.get("run_id"))


def read_safetensors(path: Path) -> tuple[list[Tensor], dict[str, str]]:
    """Return the tensors under the file's own names, and its metadata."""
    file = TensorFile(path)
    length = int.from_bytes(file.read(0, 8).tobytes(), "little")
    if length > MOST_HEADER_BYTES:
        raise CacheOracleError(
            f"{path} claims a header of {length:,} bytes; the limit is {MOST_HEADER_BYTES:,}. "
            "It is probably not a safetensors file: check its extension."
        )
    header = parse_json(file.read(8, length).tobytes(), f"The header of {path}")
    metadata = (header.pop("__metadata__", None) or {}) if isinstance(header, dict) else None
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise CacheOracleError(f"The header of {path} is not a table of tensors with text metadata. Write it again.")
    check_count(len(header), path)
    placed = sorted(
        (_entry(file, 8 + length, name, entry) for name, entry in header.items()), key=lambda item: item[:2]
    )
    end = 0
    for start, stop, tensor in placed:
        if start != end:
            raise CacheOracleError(
                f"{tensor.origin} starts at data byte {start:,}, but the tensor before it ends at {end:,}. "
                "Tensors may neither overlap nor leave gaps: write the file again."
            )
        end = stop
    if (needed := 8 + length + end) != file.size:
        fault = "It is probably cut short" if file.size < needed else "The rest belongs to no tensor"
        raise CacheOracleError(
            f"{path} has {file.size:,} bytes, but its header describes {needed:,}. {fault}: write it again."
        )
    return [tensor for _, _, tensor in placed], metadata


def _entry(file: TensorFile, data_start: int, name: str, entry: object) -> tuple[int, int, Tensor]:
    where = f"{file.path}:{name}"
    match entry:
        case {"dtype": str(code), "shape": sizes, "data_offsets": [int(start), int(stop)]}:
            pass
        case _:
            raise CacheOracleError(f"{where} lacks a dtype, a shape or two data offsets. Write the file again.")
    if code not in _BY_CODE and code not in RARE_BITS:
        raise CacheOracleError(f"{where} has the dtype {code}, which is not read. Use one of: {', '.join(_BY_CODE)}.")
    dtype, shape, offset = _BY_CODE.get(code), checked_shape(sizes, where), data_start + start
    bits = math.prod(shape) * (8 * dtype.size if dtype else RARE_BITS[code])
    if 8 * (stop - start) != bits:
        raise CacheOracleError(
            f"{where} is given {stop - start:,} bytes, but {dtype or code} {list(shape)} needs {-(-bits // 8):,}. "
            "Write the file again."
        )
    source = InFile(file, offset, dtype, shape) if dtype else rare_source(code, file, offset, shape)
    tensor = Tensor(name, source.dtype, source.shape, source, origin=where, quantization=rare_quantization(code))
    return start, stop, tensor


def write_safetensors(stream: BinaryIO, tensors: Sequence[Tensor], metadata: Mapping[str, str]) -> None:
    # Widest first, so that every tensor is aligned for readers that map the file.
    tensors = sorted(tensors, key=lambda tensor: -tensor.dtype.size)
    header: dict[str, object] = {"__metadata__": dict(metadata)}
    end = 0
    for tensor in tensors:
        offsets = [end, end := end + tensor.nbytes]
        header[tensor.name] = {"dtype": tensor.dtype.code, "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    stream.write(len(text).to_bytes(8, "little") + text)
    for tensor in tensors:
        for chunk in tensor.data.chunks():
            stream.write(chunk.view(np.uint8).data)
