"""Gathers the faults of a conversion into causes, each id once."""

from cacheoracle.causes import kinds
from cacheoracle.causes.findings import Cause
from cacheoracle.text import counted
from cacheoracle.weights.checkpoint import layer_of
from cacheoracle.weights.result import AuditedWeight, ConversionFault

_ADVICE = {
    kinds.WEIGHT_SWAP: "Check the converter's table of names, and how it cuts fused tensors and stacks experts.",
    kinds.WEIGHT_LAYOUT: "Check the converter's transposes and permutations, and the head counts that it uses.",
    kinds.WEIGHT_MISSING: "Check the converter's table of names, and load strictly, so that a lost tensor is an error.",
    kinds.NORM_GAIN: "Check where 1 is added to the norms. It must happen once: in the converter or in the engine.",
    kinds.SCALE_FACTOR: "Check for a multiplier that the converter folds in and the engine applies again.",
    kinds.QUANT_SCALES: "Check how the quantizer stores its scales and zero points, and the file's checksum.",
    kinds.PARAMETER_CHANGE: "Check the file's checksum, and what the converter does to this tensor.",
    kinds.NON_FINITE: "Check for a scale or a value that overflows float16, and the file's checksum.",
    kinds.OVERFLOW: "Convert to bfloat16 or float32.",
    kinds.NARROWED: "Check the dtype in which the converter loads the model.",
    kinds.TRUNCATION: "Round to the nearest bfloat16, with ties to even.",
    kinds.CONFIG_KEY: "Correct the setting in the converted model, or convert it again with a newer converter.",
    kinds.UNKNOWN: "Check that --model is the checkpoint that was converted, and that it was quantized only once.",
}


def causes_of(faults: list[ConversionFault], tensors: list[AuditedWeight]) -> list[Cause]:
    """Return the proven causes first. Without a fault, the one cause is the rounding, if any bit differs."""
    groups: dict[str, list[ConversionFault]] = {}
    for fault in sorted(faults, key=lambda each: each.proof == "pattern"):
        groups.setdefault(fault.cause, []).append(fault)
    sources = {each.subject: each.params.get("source") for each in faults}
    return [_cause(members, sources) for members in groups.values()] if faults else _rounding(tensors)


def _cause(faults: list[ConversionFault], sources: dict[str, str | None]) -> Cause:
    first, is_setting = faults[0], faults[0].cause == kinds.CONFIG_KEY
    summary, source = f"{first.subject} {first.text}.", sources[first.subject]
    if source and sources.get(source) == first.subject:
        summary = f"{first.subject} and {source} are swapped."
    layers = set() if is_setting else {layer_of(each.subject) for each in faults}
    params = first.params | ({"layer": layers.pop()} if len(layers) == 1 and None not in layers else {})
    proof = "fit" if first.proof == "exact" and any(each.proof == "fit" for each in faults) else first.proof
    details = {"keys" if is_setting else "tensors": [each.subject for each in faults]}
    tensor = None if is_setting else first.subject
    return Cause(first.cause, proof, params, None, tensor, summary, _ADVICE[first.cause], first.residual, None, details)


def _rounding(tensors: list[AuditedWeight]) -> list[Cause]:
    if not (rounded := [each for each in tensors if each.differing]):
        return []
    cause = kinds.WEIGHT_PRECISION if any(each.pair.allowed.quantized for each in rounded) else kinds.ROUNDING_NOISE
    summary = f"Only rounding differs, in {counted(len(rounded), 'tensor')}. Each is as close as its format allows."
    return [Cause(cause, "fit", tensor=rounded[0].pair.name, summary=summary, flag="--tolerance noise")]
