"""Noise moves the codes and scales of a quantized cache together, so they are judged by the values they stand for."""

from dataclasses import replace

import numpy as np

from cacheoracle.causes.pair import TensorPair
from cacheoracle.causes.reading import folded
from cacheoracle.tensors.bits import values
from cacheoracle.tensors.dtypes import FLOAT32, FLOAT64, UINT32, Array
from cacheoracle.tensors.names import TensorKey
from cacheoracle.tensors.sources import Box, Source
from cacheoracle.tensors.views import unpacked


class Dequantized(Source):
    def __init__(self, codes: Source, scales: Source, biases: Source | None = None) -> None:
        super().__init__(FLOAT32, codes.shape)
        self.codes, self.scales, self.biases = codes, scales, biases

    def read(self, box: Box) -> Array:
        def numbers(part: Source) -> Array:
            bits = np.ascontiguousarray(part.read((*box[:3], slice(0, part.shape[3]))))
            return values(bits, part.dtype).astype(np.float32).reshape(*bits.shape[:3], self.scales.shape[3], -1)

        with np.errstate(all="ignore"):  # the comparison calls this from threads of its own
            groups = numbers(self.codes) * numbers(self.scales) + (numbers(self.biases) if self.biases else 0)
        return np.asarray(groups.reshape(*groups.shape[:3], self.shape[3]).view(FLOAT32.storage)[..., box[3]])


def joined(pairs: list[TensorPair]) -> list[TensorPair]:
    """Replace the codes, scales and biases of each quantized tensor by one pair, where their sizes fit together."""
    by_name = {pair.name: pair for pair in pairs}
    for codes in (pair for pair in pairs if pair.key.component == "codes" and pair.size and pair.positional):
        name = codes.name.removesuffix(".codes")
        others = [by_name[other] for other in (f"{name}.scales", f"{name}.biases") if other in by_name]
        if name not in by_name and f"{name}.scales" in by_name and (whole := _joined(name, codes, others)):
            by_name[codes.name] = whole
            for other in others:
                del by_name[other.name]
    return list(by_name.values())


def _joined(name: str, codes: TensorPair, others: list[TensorPair]) -> TensorPair | None:
    groups, stored, parts = others[0].shape[3], codes.stored, [codes, *others]
    for other in others:
        if not other.numeric or other.shape != (*codes.shape[:3], groups) or other.stored.dtype == FLOAT64:
            return None
    if codes.oracle.dtype.size != 1 or codes.shape[3] % groups:
        return None
    packed = stored.oracle.dtype == UINT32
    bits = stored.quantization.bits if packed and stored.quantization else 8
    uncut = None
    if len(lengths := [each.uncut for each in others if each.uncut]) == len(others):
        whole = (unpacked(side.data, bits) if packed else side.data for side in (stored.native, stored.oracle))
        ours, theirs = (folded(side, stored.position_axis) for side in whole)
        uncut = Dequantized(ours, *(each[0] for each in lengths)), Dequantized(theirs, *(each[1] for each in lengths))
    native, oracle = Dequantized(*(each.native for each in parts)), Dequantized(*(each.oracle for each in parts))
    comparisons = tuple(each.comparison for each in parts if each.comparison)
    return replace(
        codes.replaced(native=native, oracle=oracle),
        key=TensorKey.of(name),
        uncut=uncut,
        parts=comparisons,
        code_bits=bits,
    )
