"""The forward's contracts: no representable result overflows, and no small one is lost."""

import numpy as np

from cacheoracle.experiments.primitive.cases import Case
from cacheoracle.experiments.primitive.findings import ContractCheck
from cacheoracle.experiments.primitive.truth import Formula, Truth, largest, smallest_normal
from cacheoracle.tensors.dtypes import FLOAT32, Array

_OVERFLOW = "The result is not finite, though the inputs are finite and the true result is representable."
_FLUSHED_INPUT = "The result is not finite, as it would be if the device read this subnormal input as zero."


def check_range(check: ContractCheck, case: Case, formula: Formula, truth: Truth) -> None:
    output = case.outputs[0]
    if not output.dtype.is_float:
        check.skipped = "the result is not a float"
        return
    found, size = case.numbers(output), np.abs(truth.values)
    representable = truth.posed & (size + truth.play < largest(output.dtype))
    check.checked += int(representable.sum())
    overflows = representable & ~np.isfinite(found)
    if case.elementwise and len(case.inputs) == 1:
        overflows |= _beyond_a_cliff(case.arguments[0], found, truth, largest(output.dtype))
    elif not case.elementwise and _scaled_over_a_cliff(formula, case.arguments, truth, largest(output.dtype)):
        overflows |= ~np.isfinite(found)
    as_zeros = overflows & _not_finite_once_flushed(case, formula)
    overflows &= ~as_zeros
    check.flag("flushed-input", _FLUSHED_INPUT, case, output, as_zeros, truth.values, note=True)
    check.flag("overflow", _OVERFLOW, case, output, overflows, np.where(representable, truth.values, np.nan))

    tiny = smallest_normal(output.dtype)
    vanished = representable & (found == 0) & truth.nonzero & (size >= tiny * output.dtype.epsilon)
    if case.elementwise:
        sizes = np.abs(case.arguments)
        # In x * sigmoid(x), say, it is the factor beside x that is subnormal.
        # The difference of two small inputs can be subnormal too, but float16's are never that small in float32.
        least = tiny if len(sizes) == 1 else max(tiny, smallest_normal(FLOAT32) / output.dtype.epsilon)
        subnormal = (size < 2 * tiny * np.maximum(1, sizes).prod(axis=0)) | ((sizes < least) & (sizes > 0)).any(axis=0)
    else:
        vanished &= size > 4 * case.dtype.epsilon * truth.typical
        subnormal = size < 2 * tiny
    lost = "The result is zero, though the true result is a normal number: it cancels or underflows on the way."
    check.flag("lost-result", lost, case, output, vanished & ~subnormal, truth.values)
    flushed = "The result is zero where the true result, an input or a factor on the way is subnormal."
    check.flag("lost-subnormal", flushed, case, output, vanished & subnormal, truth.values, note=True)


def check_output(check: ContractCheck, case: Case, truth: Truth, reference: Array) -> None:
    """Compare a native kernel's results with the truth. It may round a little worse than MLX's `reference`."""
    output = case.outputs[0]
    found = case.numbers(output)
    rounding = max(4 * case.dtype.epsilon, 4 * output.dtype.epsilon, 1e-4) if output.dtype.is_float else 0.0
    allowed = rounding * (np.abs(truth.values) + truth.typical) + 2 * truth.play
    allowed = allowed + 2 * np.nan_to_num(np.abs(reference - truth.values), nan=0, posinf=0)
    judged = truth.posed & np.isfinite(found) & np.isfinite(truth.values) & np.isfinite(allowed)
    check.checked += int(judged.sum())
    summary = "The result is further from the true one than rounding explains."
    check.flag("wrong-output", summary, case, output, judged & (np.abs(found - truth.values) > allowed), truth.values)


def _not_finite_once_flushed(case: Case, formula: Formula) -> Array:
    """Mark the results that are not finite when subnormal inputs count as zero, as they do on Metal."""
    arguments, tiny = case.arguments, smallest_normal(case.dtype)
    flushed = [np.where(np.abs(each) < tiny, each * 0, each) for each in arguments]
    return np.asarray(~np.isfinite(formula(flushed)) & np.isfinite(formula(arguments)))


def _beyond_a_cliff(x: Array, found: Array, truth: Truth, most: float) -> Array:
    """Mark where the formula overflows in float64 too, though its trend is nowhere near the limit."""
    beyond = np.zeros(x.shape, bool)
    for side in (x, -x):
        outward = np.isfinite(side) & (side >= 1)
        points, first = np.unique(side[outward], return_index=True)
        sizes = np.abs(truth.values[outward][first])
        finite = np.flatnonzero(np.isfinite(sizes))
        if finite.size < 16 or (last := finite[-1]) + 2 >= points.size:
            continue
        before = finite[-8]
        growth = np.log(sizes[last] / sizes[before]) / (points[last] - points[before])
        if sizes[last] * np.exp(growth * (points[last + 1] - points[last])) < most / 16:
            reach = points[last] + np.log(most / 16 / sizes[last]) / growth if growth > 0 else np.inf
            beyond |= outward & (side > points[last]) & (side < reach) & np.isinf(found) & np.isinf(truth.values)
    return beyond


def _scaled_over_a_cliff(formula: Formula, arguments: list[Array], truth: Truth, most: float) -> bool:
    """Test the same for an array, by shrinking its first input. Small values would be the edge of a domain."""
    if np.isfinite(truth.values).all() or not truth.posed.all() or arguments[0].dtype.kind != "f":
        return False
    factor, steps = 0.9, 1
    while np.abs(arguments[0]).max() * factor**steps > 16:
        near, nearer = (
            np.abs(formula([arguments[0] * factor**each, *arguments[1:]])).max() for each in (steps, steps + 1)
        )
        if np.isfinite(near):
            return bool(near * (near / nearer) ** steps < most / 16)
        steps += 1
    return False
