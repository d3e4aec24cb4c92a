"""Quantized keys and values: packed codes, with a scale and a bias for each group."""

from typing import Any

from cacheoracle.reference.logical import LogicalState, buffers, first_rows
from cacheoracle.tensors.hints import Quantization


def quantized(entry: Any) -> LogicalState:
    offset, packing = int(entry.offset), {"bits": entry.bits, "group_size": entry.group_size}
    parts = {
        f"{role}.{name}": first_rows(buffer, offset, quantization=Quantization(**packing))
        for role, triple in buffers(entry).items()
        for name, buffer in zip(("codes", "scales", "biases"), triple, strict=False)  # some modes have no biases
    }
    return LogicalState("attention", parts, {"offset": offset, **packing})
