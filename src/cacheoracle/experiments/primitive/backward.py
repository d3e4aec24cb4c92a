"""The backward's contract: it is the derivative of its own forward, times the incoming gradient."""

from dataclasses import dataclass

import numpy as np

from cacheoracle.experiments.primitive.cases import Case
from cacheoracle.experiments.primitive.findings import ContractCheck
from cacheoracle.experiments.primitive.mechanisms import explain
from cacheoracle.experiments.primitive.slopes import (
    coordinates,
    directional_quotients,
    settle,
    slopes_of,
)
from cacheoracle.experiments.primitive.truth import (
    Formula,
    Truth,
    largest,
    precision_of,
    smallest_normal,
    truth_of,
)
from cacheoracle.tensors.dtypes import Array

_MOST_TIES = 8


@dataclass(frozen=True)
class GradientTruth:
    """This is what the named operation can say about one gradient of one case."""

    formula: Formula
    output: Truth
    backward: Formula | None  # its own backward in float64
    reference: Array | None = None  # its own gradient in the case's dtype, where a native kernel is being judged


def check_gradient(check: ContractCheck, case: Case, number: int, truths: GradientTruth) -> None:
    assert case.incoming is not None
    tensor, incoming = case.gradients[number], case.numbers(case.incoming)
    found = case.numbers(tensor).ravel()
    points = np.arange(found.size) if case.elementwise else coordinates(found.size)
    slopes, typical = slopes_of(case, number, truths.formula, incoming, points)

    most = largest(tensor.dtype) / 4  # a factor may come last, so a product near the limit can overflow honestly
    posed = truths.output.posed & (np.abs(truths.output.values) < most) & np.isfinite(incoming)
    # A result that overflowed or was lost is a finding of its own, and the gradient behind it is no second one.
    results = case.numbers(case.outputs[0])
    posed &= np.isfinite(results) & ~((results == 0) & truths.output.nonzero & case.elementwise)
    posed = posed.ravel() if case.elementwise else np.full(points.size, posed.all())
    posed &= np.abs(slopes.value) < most / 4
    check.checked += int((posed & (slopes.smooth | slopes.kink)).sum())

    def flag(id: str, summary: str, failing: Array, note: bool = False) -> None:
        marked, expected = np.zeros(found.size, bool), np.zeros(found.size)
        marked[points], expected[points] = failing & posed, np.where(slopes.smooth, slopes.value, np.nan)
        check.flag(id, summary, case, tensor, marked, expected, note)

    broken = posed & ~np.isfinite(found[points])
    wide = truth_of(truths.backward, case) if truths.backward else None
    slack = _rounding_slack(case, found, typical, wide, truths.reference)
    relative = 8 * max(case.dtype.epsilon, tensor.dtype.epsilon)
    wrong = posed & slopes.contradict(found[points], relative, slack[points])
    extreme, strained = (mask.ravel() if case.elementwise else mask for mask in _hard_inputs(case))
    best, decisive = found[points], wrong & ~extreme
    if truths.reference is not None:
        # A kernel is excused at the ends of the range only where MLX is in trouble there too.
        extreme = extreme & ~np.isfinite(truths.reference.ravel()[points])
    elif wide:
        # In float64 the formula itself is judged, far more sharply than its rounded result can be.
        blur = 8 * precision_of(wide.values).epsilon * typical + (1e-5 if strained.all() else 0)
        mistaken = posed & ~broken & slopes.contradict(wide.values.ravel()[points], absolute=blur)
        best = np.where(mistaken, wide.values.ravel()[points], best)
        wrong, decisive = wrong | mistaken, (decisive & ~strained) | mistaken
    if case.elementwise:
        wrong &= _resolved(case)
    decisive &= wrong

    kinks = posed & slopes.kink & ~broken
    at_fault = any((each.id, each.subject) == ("wrong-gradient", tensor.name) for each in check.findings)
    if not (case.elementwise or at_fault) and wrong.any() and _tied(case.arguments[number])[points][wrong].all():
        # Among three equal values, the median moves with none of them alone, though one of them gets its gradient.
        kinks, wrong, decisive = kinks | wrong, np.zeros_like(wrong), np.zeros_like(wrong)
    flag("kink", "A kink or a tie: there is no one slope, so any finite gradient is accepted.", kinks, note=True)
    flag("non-finite-at-kink", "The gradient is not finite at a kink.", broken & slopes.kink, note=True)
    if not (case.elementwise or at_fault or decisive.any()) and kinks.any() and not broken.any() and not strained:
        _check_ties(check, case, number, truths.formula, points[kinks], slack + relative * np.abs(found))

    # One mechanism is one finding: if it shows at an ordinary input, the extreme inputs are counted with it.
    broken &= slopes.smooth
    if (broken & ~extreme).any():
        kind = "NaN" if np.isnan(found[points][broken]).all() else "not finite"
        flag(
            "non-finite-gradient",
            f"The gradient is {kind}, though the forward is finite and has a finite slope.",
            broken,
        )
        broken = np.zeros_like(broken)
    if decisive.any():
        reason = (
            ""
            if at_fault
            else explain(case, number, truths.formula, points[decisive], best[decisive], slopes.value[decisive])
        )
        flag("wrong-gradient", f"The gradient is not the slope of the forward{reason}.", wrong)
        wrong = np.zeros_like(wrong)
    summary = "The gradient overflows or loses its digits, but only where the inputs strain the dtype."
    flag("strained-gradient", summary, broken | wrong, note=True)


def _hard_inputs(case: Case) -> tuple[Array, Array]:
    """Mark where a square of the inputs leaves the dtype's range, and whether an array can saturate."""
    sizes, most = [np.abs(each).astype(float) for each in case.arguments], largest(case.dtype) / 4
    if case.elementwise:
        beyond = [(size**2 > most) | ((size > 0) & (size**2 < 4 * smallest_normal(case.dtype))) for size in sizes]
        return np.any(beyond, axis=0), np.array([False])
    floats = [size for size, tensor in zip(sizes, case.inputs, strict=True) if tensor.dtype.is_float]
    extreme = any(np.sum(size**2, axis=-1 if size.ndim else None).max() > most for size in floats)
    return np.array(extreme), np.array(any(size.max() > 8 for size in floats))


def _resolved(case: Case) -> Array:
    """Mark where float64 can take a step small enough to tell a staircase from a slope."""
    sizes = np.abs(case.arguments).reshape(len(case.inputs), -1)
    if len(sizes) == 1:
        return np.asarray(sizes[0] < 2.0**24)
    return np.asarray(((sizes == 0) | (np.abs(np.log2(sizes)) <= 8)).all(axis=0))


def _tied(x: Array) -> Array:
    _, level, counts = np.unique(x.ravel(), return_inverse=True, return_counts=True)
    return np.asarray(counts[level] > 1)


def _rounding_slack(case: Case, found: Array, typical: float, wide: Truth | None, reference: Array | None) -> Array:
    """Return the error that honest rounding may leave in each element of a gradient."""
    slack = np.full(found.size, max(8 * case.dtype.epsilon, 1e-5) * typical + smallest_normal(case.dtype))
    if wide:
        play = wide.play.ravel()
        slack += 4 * (play if case.elementwise else np.maximum(play, np.fmax.reduce(play) / 2))
        if reference is not None:
            theirs = np.nan_to_num(np.abs(reference - wide.values).ravel(), nan=0, posinf=0)
            slack += 2 * (theirs if case.elementwise else theirs.max())
    return slack


def _check_ties(check: ContractCheck, case: Case, number: int, formula: Formula, kinks: Array, slack: Array) -> None:
    """Equal elements that move together stay tied, so however they share the gradient, its sum is fixed."""
    assert case.incoming is not None
    x, tensor = case.arguments[number].ravel(), case.gradients[number]
    found = case.numbers(tensor).ravel()
    levels = np.unique(x[kinks])[-_MOST_TIES:]
    groups = [np.flatnonzero(x == level) for level in levels]
    slopes = settle(directional_quotients(formula, case, number, case.numbers(case.incoming), groups), 0.0)
    sums = np.array([found[group].sum() for group in groups])
    allowed = np.array([np.sqrt(np.sum(slack[group] ** 2)) for group in groups])
    failing = np.zeros(x.size, bool)
    failing[kinks] = np.isin(x[kinks], levels[slopes.contradict(sums, absolute=allowed)])
    summary = "The gradients of tied elements do not add up to the slope of moving them together."
    check.flag("wrong-tie", summary, case, tensor, failing, np.full(x.size, np.nan))
