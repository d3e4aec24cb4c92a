"""Quantized caches. Noise moves codes and scales together, so they are judged by the values that they stand for."""

from dataclasses import replace

import numpy as np

from cacheoracle.causes.damage import Reading
from cacheoracle.causes.exhibit import Exhibit, distance, folded, middle
from cacheoracle.causes.findings import Cause, Proof
from cacheoracle.causes.scene import Finding, Scene, glimpse
from cacheoracle.tensors.bits import values
from cacheoracle.tensors.dtypes import FLOAT32, FLOAT64, UINT32, Array
from cacheoracle.tensors.sources import Box, Source
from cacheoracle.tensors.views import unpacked

_PARTS = "codes", "scales", "biases"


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


def joined(exhibits: list[Exhibit]) -> list[Exhibit]:
    """With the parts of each quantized tensor as one exhibit, where their sizes fit and the codes' width is known."""
    by_name = {each.name: each for each in exhibits}
    replacements: dict[str, Exhibit | None] = {}
    for codes in (each for each in exhibits if each.name.endswith(".codes")):
        name = codes.name.removesuffix(".codes")
        parts = [by_name[f"{name}.{part}"] for part in _PARTS if f"{name}.{part}" in by_name]
        if name not in by_name and (whole := _joined(name, parts)):
            replacements |= dict.fromkeys(each.name for each in parts) | {codes.name: whole}
    return list(filter(None, (replacements.get(each.name, each) for each in exhibits)))


def _joined(name: str, parts: list[Exhibit]) -> Exhibit | None:
    codes, *others = parts
    if not others or not others[0].name.endswith(".scales") or not codes.size or not codes.positional:
        return None
    fitting = all(each.numeric and each.shape == (*codes.shape[:3], others[0].shape[3]) for each in others)
    if (
        not fitting
        or any(FLOAT64 in (each.a.dtype, each.b.dtype) for each in others)
        or codes.b.dtype.size != 1
        or codes.shape[3] % others[0].shape[3]
    ):
        return None
    packed = codes.pair.oracle.dtype == UINT32
    bits = codes.pair.quantization.bits if packed and codes.pair.quantization else 8
    uncut = None
    if all(each.uncut for each in others) and codes.pair.position_axis is not None:
        stored = [unpacked(side.data, bits) if packed else side.data for side in (codes.pair.native, codes.pair.oracle)]
        ours, theirs = (
            Dequantized(
                folded(stored[side], codes.pair.position_axis), *(each.uncut[side] for each in others if each.uncut)
            )
            for side in (0, 1)
        )
        uncut = ours, theirs
    a, b = Dequantized(*(each.a for each in parts)), Dequantized(*(each.b for each in parts))
    found = tuple(each.found for each in parts if each.found)
    return replace(codes, name=name, a=a, b=b, found=None, uncut=uncut, parts=found, code_bits=bits)


def quant_scales(scene: Scene, reading: Reading) -> Finding | None:
    """The replay: the native's codes with the oracle's scales and biases."""
    subject = scene.exhibits[reading.exhibit.name]
    name, _, part = subject.name.rpartition(".")
    if part in _PARTS[1:] and (codes := scene.exhibits.get(f"{name}.codes")) and codes.equal:
        cause = _cause(subject, name, "are wrong")
        return Finding(replace(cause, proof="exact"), spoiled=scene.downstream(subject), settled=[subject.name])
    a, b = subject.a, subject.b
    if not (isinstance(a, Dequantized) and isinstance(b, Dequantized) and subject.parts):
        return None
    after = scene.reread(reading, subject.replayed(a=Dequantized(a.codes, b.scales, b.biases)))
    # Noise can make the two sides count a group's codes from opposite ends, so a few rows may stay wrong.
    typical = middle(after.profile.by_row)
    if after.error > reading.error / 2 or (
        after.damage and not (typical <= reading.allowance.limit and typical < middle(reading.profile.by_row) / 4)
    ):
        return None
    cause = _cause(subject, subject.name, _how(subject, a, b))
    wrong = next(each.pair.name for each in subject.parts[1:] if not each.equal)
    proof: Proof = (
        "exact" if subject.parts[0].equal else "pattern" if after.damage or after.allowance.inherited else "fit"
    )
    cause = replace(cause, proof=proof, residual=after.error, tensor=wrong)
    return Finding(cause, spoiled=scene.downstream(subject), settled=[subject.name])


def _how(subject: Exhibit, a: Dequantized, b: Dequantized) -> str:
    spans = glimpse(subject)
    ours, theirs = subject.replayed(a=a.scales, b=b.scales).numbers(*spans)
    if b.biases and distance(*subject.replayed(a=a.scales, b=b.biases).numbers(*spans)) < 0.05:
        return "have changed places"
    ratio = middle(ours[theirs != 0] / theirs[theirs != 0])
    if abs(ratio - 1) > 0.01 and distance(ours, ratio * theirs) < 0.05:
        return f"are wrong: the scales are {ratio:.3g} times the oracle's"
    return "are wrong"


def _cause(subject: Exhibit, name: str, how: str) -> Cause:
    return Cause(
        "quant-scales",
        "fit",
        summary=f"The codes of {name} agree, but its scales or biases {how}.",
        advice="Check the group size, the order of scales and biases, and that a trim, a restore or a growing buffer "
        "moves them with the codes.",
        **subject.place(),
    )
