"""Read the bits of a PyTorch tensor, and snapshot it under a policy."""

from typing import Any

import numpy as np
import torch

from cacheoracle.errors import CacheOracleError
from cacheoracle.tensors.dtypes import Array, DType, dtype_named

TorchTensor = Any  # PyTorch's types are not followed, so that type checks need no PyTorch


def to_bits(array: TorchTensor, copy: bool = True) -> tuple[Array, DType]:
    """Read through an integer view, because NumPy has no bfloat16 and a cast could rewrite a NaN."""
    dtype = dtype_named(str(array.dtype).rpartition(".")[2])
    integers = array.detach().resolve_neg().view(getattr(torch, f"int{8 * dtype.size}"))
    bits = integers.cpu().numpy().view(dtype.storage)
    return bits.copy() if copy else bits, dtype


def from_bits(bits: Array, dtype: DType) -> TorchTensor:
    """Return a tensor on the CPU."""
    integers = torch.from_numpy(np.array(bits, order="C").view(f"i{dtype.size}"))
    return integers.view(getattr(torch, dtype.name))


def to_numbers(array: TorchTensor) -> Array:
    """Return the values, with floats as float32. They may share the tensor's memory."""
    return np.asarray((array.float() if array.is_floating_point() else array).numpy(force=True))


def from_numbers(numbers: Array, like: TorchTensor) -> TorchTensor:
    """Return a copy, since a model may change it in place."""
    return torch.from_numpy(np.array(numbers, np.float32, order="C")).to(like.device, like.dtype)


def snapshot_array(array: TorchTensor, policy: str) -> TorchTensor:
    array = array.detach()  # a new object that shares the memory
    if policy == "raw":
        return array.clone()
    if policy == "lazy":
        return array
    if policy == "deep":
        return array + torch.zeros_like(array)
    raise CacheOracleError(f"{policy!r} is not a policy. Use raw, lazy or deep.")


def choose_device(name: str | None) -> str:
    """Check that the device is there. The default is the CPU, which needs no driver and repeats its bits."""
    if name not in (None, "cpu") and not getattr(torch, str(name)).is_available():
        raise CacheOracleError(f"The device {name} was asked for, but PyTorch finds none here. Use --device cpu.")
    return name or "cpu"


def free_memory() -> None:
    if torch.accelerator.is_available():
        getattr(torch, torch.accelerator.current_accelerator().type).empty_cache()
