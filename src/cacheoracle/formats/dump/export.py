"""Writes one plain file per tensor beside a dump, for an engine's own tests to read."""

from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote

import numpy as np

from cacheoracle.files import whole_file
from cacheoracle.tensors.bits import widen
from cacheoracle.tensors.dtypes import FLOAT32, DType, holds
from cacheoracle.tensors.dump import Tensor

EXPORTS = ("f32", "raw", "npy")


def export_tensors(tensors: Iterable[Tensor], folder: Path, form: str) -> list[str]:
    """Write the files under `folder/form/`, and return their paths from `folder`."""
    names = []
    for tensor in tensors:
        dtype = _exported_dtype(tensor.dtype, form)
        extension = "npy" if form == "npy" else dtype.code.lower()
        names.append(f"{form}/{quote(_stem(tensor), safe='')}.{extension}")
        with whole_file(folder / names[-1]) as stream:
            if form == "npy":
                header = {"descr": np.dtype(dtype.name).str, "fortran_order": False, "shape": tensor.shape}
                np.lib.format.write_array_header_1_0(stream, header)
            for chunk in tensor.data.chunks():
                stream.write(widen(chunk, tensor.dtype, dtype).view(np.uint8).data)
    return names


def _exported_dtype(dtype: DType, form: str) -> DType:
    numpy_has_it = dtype.name in np.sctypeDict and not dtype.name.startswith(("bfloat", "float8"))
    keep = form == "raw" or (form == "npy" and numpy_has_it) or not holds(FLOAT32, dtype)
    return dtype if keep else FLOAT32


def _stem(tensor: Tensor) -> str:
    """Keys and values get names such as `cold-prefill-key35`, as engines give them. Others keep their full name."""
    plain = tensor.role and tensor.name == f"layers.{tensor.layer}.{tensor.role}"
    name = f"{str(tensor.role).removesuffix('s')}{tensor.layer}" if plain else tensor.name
    return f"{tensor.stage}-{name}" if tensor.stage else name
