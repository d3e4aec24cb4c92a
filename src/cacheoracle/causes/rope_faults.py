"""The ways in which a rotation goes wrong. Each proposes a replay, with its parameters estimated from a sample."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cacheoracle.causes.phases import ROUND_BASES, Phases, Sample, least, roundest, shared_frequencies
from cacheoracle.causes.rotary import Frame, Rope
from cacheoracle.tensors.dtypes import Array

Replay = Callable[[Array, Array], Array]  # the native's keys, from the oracle's and their positions
_PLAIN = Rope(1e4)
FREE = 20  # the complexity of a table of frequencies fitted one by one


@dataclass(frozen=True)
class Hypothesis:
    id: str
    params: dict[str, Any]
    summary: str  # what the native does, to follow "In layer 3 the native"
    replay: Replay
    complexity: int = 0  # in fitted digits: of two that fit alike, the simpler is taken


def turning(phases: Phases, angles: Callable[[Array], Array], gain: float = 1.0) -> Replay:
    return lambda keys, positions: phases.frame.turned(keys, angles(positions[:, None].astype(np.float64)), gain)


def _sloped(phases: Phases, slopes: Array, gain: float = 1.0) -> Replay:
    return turning(phases, lambda at: at * slopes, gain)


def oddity(base: float) -> int:
    """Where several readings fit, those with a base that models really have are preferred."""
    return 0 if 5e3 <= base <= 2e7 else 4


def frequencies(phases: Phases, ropes: list[Rope]) -> Iterator[Hypothesis]:
    """Turns that grow in proportion to the position."""
    for rank, rope in enumerate(ropes):
        for hypothesis in _against(phases, rope):
            if phases.gain == 1 or phases.turned or "attention_factor" in hypothesis.params:
                yield replace(hypothesis, complexity=hypothesis.complexity + rank)
    if not ropes and (phases.gain == 1 or phases.turned):
        yield from _without_config(phases)


def _against(phases: Phases, rope: Rope) -> Iterator[Hypothesis]:
    dims, slack = phases.frame.dims, phases.slack
    theirs, plain = rope.frequencies(dims), Rope(rope.base)
    gain = 1.0 if phases.gain == 1 else 1 / rope.gain if abs(phases.gain * rope.gain - 1) < 0.02 else phases.gain
    yield Hypothesis("rope-missing", {}, "keys are not rotated at all", _sloped(phases, -theirs, gain))
    if rope.scaled:
        text = f"never applies the {rope.kind} scaling of the config"
        replay = _sloped(phases, plain.frequencies(dims) - theirs, gain)
        yield Hypothesis("rope-frequency", {"scale": 1.0, "scaling": "none"}, text, replay)
    if rope.gain != 1 and gain == 1 / rope.gain:
        text = f"leaves out YaRN's attention factor of {rope.gain:.4g}"
        yield Hypothesis("rope-frequency", {"attention_factor": 1.0}, text, _sloped(phases, 0 * theirs, gain))
    for own in [rope, plain][: 1 + rope.scaled]:
        unscaled = "" if own is rope else f", without its {rope.kind} scaling"

        def cost(bases: Array, own: Rope = own) -> Array:
            return phases.slope_cost(own.frequencies(dims, bases) - theirs)

        base, digits = roundest(least(cost), cost, slack)
        if base != rope.base:
            text = f"rotates with the base {base:,.8g} where the oracle has {rope.base:,.8g}{unscaled}"
            replay = _sloped(phases, replace(own, base=base).frequencies(dims) - theirs, gain)
            yield Hypothesis("rope-frequency", {"base": base}, text, replay, digits + (own is not rope))
        if own.kind != "linear":
            scale, digits = _multiple(phases, own.frequencies(dims), theirs)
            text = f"multiplies its positions by {scale:g}{unscaled}"
            replay = _sloped(phases, scale * own.frequencies(dims) - theirs, gain)
            if scale not in (0, 1):
                yield Hypothesis("rope-frequency", {"scale": scale}, text, replay, digits + (own is not rope))
    if rope.kind in ("llama3", "yarn"):

        def factor_cost(factors: Array) -> Array:
            return phases.slope_cost(np.stack([rope.with_factor(each).frequencies(dims) for each in factors]) - theirs)

        factor, digits = roundest(least(factor_cost, np.geomspace(1, 256, 17), 7), factor_cost, slack)
        text = f"applies {rope.kind} scaling with the factor {factor:g} where the config has {rope.factor:g}"
        replay = _sloped(phases, rope.with_factor(factor).frequencies(dims) - theirs, phases.gain)
        if factor != rope.factor:
            yield Hypothesis("rope-frequency", {"scale": 1 / factor, "factor": factor}, text, replay, digits)


def _multiple(phases: Phases, unit: Array, theirs: Array) -> tuple[float, int]:
    """The native's frequencies as a multiple of `unit`."""
    best = float(phases.weights @ (unit * (phases.slopes + theirs)) / max(phases.weights @ unit**2, 1e-300))
    if phases.slope_cost(-theirs) <= phases.slope_cost(best * unit - theirs) + phases.slack:
        return 0.0, 0
    return roundest(best, lambda scales: phases.slope_cost(scales[:, None] * unit - theirs), phases.slack)


def _without_config(phases: Phases) -> Iterator[Hypothesis]:
    """The turn is the difference of two geometric series, which shows the oracle's base too."""
    dims, slopes, weights = phases.frame.dims, phases.slopes, phases.weights

    def scaled_cost(bases: Array) -> Array:
        units = _PLAIN.frequencies(dims, bases)
        multiples = units @ (weights * slopes) / np.maximum(units**2 @ weights, 1e-300)
        return phases.slope_cost(multiples[:, None] * units)

    def based_cost(bases: Array) -> Array:
        """Each of the oracle's bases with the native's best, found by Gauss-Newton steps on its logarithm."""
        wanted, powers = _PLAIN.frequencies(dims, bases) + slopes, -np.arange(0, dims, 2) / dims
        grid = np.geomspace(11, 3e9, 40)
        own = grid[(weights * (_PLAIN.frequencies(dims, grid) - wanted[:, None]) ** 2).sum(-1).argmin(1)]
        for _ in range(5):
            table = _PLAIN.frequencies(dims, own)
            step = ((wanted - table) * table * powers) @ weights / np.maximum((table * powers) ** 2 @ weights, 1e-300)
            own = own * np.exp(step.clip(-1, 1))
        return np.asarray((_PLAIN.frequencies(dims, own) - wanted) ** 2 @ weights)

    for cost in (scaled_cost, based_cost):
        base, digits = roundest(least(cost), cost, phases.slack)
        for each in _against(phases, Rope(base)):
            if each.id != "rope-missing" or phases.slopes[0] < -0.9:
                inferred = each.summary + " (inferred without a config.json, for an oracle that does not scale)" * bool(
                    each.params
                )
                yield replace(each, summary=inferred, complexity=each.complexity + digits + oddity(base))


def free_frequencies(phases: Phases, ropes: list[Rope]) -> Iterator[Hypothesis]:
    """No formula fits, but each pair still turns at a steady rate."""
    slopes, weights = phases.slopes, phases.weights
    if phases.sample.positions.size < 6 or not phases.turned:
        return
    replay = _sloped(phases, slopes, phases.gain)
    certain = slopes[weights > weights.max() / 1e4]
    if not ropes and abs(slopes[0] + 1) < 0.01 and (np.diff(certain) > -1e-3).all() and certain.max() < 1e-3:
        yield Hypothesis("rope-missing", {}, "keys are not rotated at all", replay, FREE)
        return
    worst = int(np.argmax(weights * slopes**2))
    text = (
        f"rotates at other frequencies that fit no one base or scale (pair {worst} by {slopes[worst]:+.3g} a position)"
    )
    yield Hypothesis("rope-frequency", {}, text, replay, FREE)


def pairings(sample: Sample, ours: Frame, theirs: Frame, ropes: list[Rope], free: bool) -> Iterator[Hypothesis]:
    """The oracle's rotation undone, and another one applied to other pairs."""

    def replay_of(own: Array, other: Array, gain: float = 1.0) -> Replay:
        def replay(keys: Array, positions: Array) -> Array:
            at = positions[:, None].astype(np.float64)
            return ours.turned(theirs.turned(keys, -at * other, 1 / gain), at * own, gain)

        return replay

    def cost_over(part: Sample) -> Callable[[Array], Array]:
        def cost(bases: Array) -> Array:
            a, b = (np.broadcast_to(side[:1], (bases.size, *side.shape[1:])) for side in (part.a, part.b))
            own, other = (-part.positions[:, None] * _PLAIN.frequencies(f.dims, bases)[:, None] for f in (ours, theirs))
            return np.asarray(np.square(ours.turned(a, own) - theirs.turned(b, other)).sum((1, 2)))

        return cost

    complexity = 0
    if not ropes:
        near, wide = cost_over(sample.rows(slice(6))), cost_over(sample.thinned(16))
        rough = least(near, rounds=3)
        base = least(wide, np.sort(np.append(rough * np.geomspace(0.8, 1.25, 9), ROUND_BASES)), 8)
        base, complexity = roundest(base, wide, 0.02 * float(wide(np.array([base]))[0]))
        ropes = [Rope(base)]
    if ours.dims == theirs.dims:
        name, text = "rope-pairing", f"rotates {ours} together, where the oracle rotates {theirs}"
    else:
        name = "rope-frequency" if ours.neighbours and theirs.neighbours else "rope-pairing"
        text = f"rotates {ours.dims} dims of each head, where the oracle rotates {theirs.dims}"
    params = {"pairing": "neighbours" if ours.neighbours else "halves", "dims": ours.dims}
    for rope in ropes:
        own, other = rope.frequencies(ours.dims), rope.frequencies(theirs.dims)
        if free:
            own = other = shared_frequencies(sample.rows(slice(128)), ours, theirs, own * (sample.positions[0] > 0))
        yield Hypothesis(name, params, text, replay_of(own, other, rope.gain), FREE if free else complexity)
