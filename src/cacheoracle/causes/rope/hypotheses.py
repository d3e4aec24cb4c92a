"""Rotations with the wrong frequencies or the wrong pairs. Their parameters are estimated from a sample."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from cacheoracle.causes import kinds
from cacheoracle.causes import thresholds as th
from cacheoracle.causes.rope.config import PLAIN, Pairing, RopeSchedule
from cacheoracle.causes.rope.fit import (
    FREE,
    ROUND_BASES,
    KeySample,
    Phases,
    RopeFault,
    Rotation,
    grid_minimize,
    roundest,
)
from cacheoracle.tensors.dtypes import Array

NOT_ROTATED = "keys are not rotated at all"


def frequencies(phases: Phases, ropes: list[RopeSchedule]) -> Iterator[RopeFault]:
    """Yield the faults whose angles grow in proportion to the position."""
    for rank, rope in enumerate(ropes):
        for fault in faults_of(phases, rope):
            if phases.gain == 1 or phases.is_rotated or "attention_factor" in fault.params:
                yield replace(fault, complexity=fault.complexity + rank)


def faults_of(phases: Phases, rope: RopeSchedule) -> Iterator[RopeFault]:
    dims, slack = phases.pairing.dims, phases.slack
    theirs, plain = rope.frequencies(dims), RopeSchedule(rope.base)
    lacks_gain = abs(phases.gain * rope.gain - 1) < th.SAME_ROPE_GAIN
    gain = 1.0 if phases.gain == 1 else 1 / rope.gain if lacks_gain else phases.gain
    yield RopeFault(kinds.ROPE_MISSING, {}, NOT_ROTATED, phases.linear_rotation(-theirs, gain))
    if rope.scaled:
        text = f"never applies the {rope.kind} scaling of the config"
        apply = phases.linear_rotation(plain.frequencies(dims) - theirs, gain)
        yield RopeFault(kinds.ROPE_FREQUENCY, {"scale": 1.0, "scaling": "none"}, text, apply)
    if rope.gain != 1 and gain == 1 / rope.gain:
        text = f"leaves out YaRN's attention factor of {rope.gain:.4g}"
        yield RopeFault(kinds.ROPE_FREQUENCY, {"attention_factor": 1.0}, text, phases.linear_rotation(0 * theirs, gain))
    for own in [rope, plain] if rope.scaled else [rope]:
        unscaled = "" if own is rope else f", without its {rope.kind} scaling"

        def cost(bases: Array, own: RopeSchedule = own) -> Array:
            return phases.slope_cost(own.frequencies(dims, bases) - theirs)

        base, digits = roundest(grid_minimize(cost), cost, slack)
        if base != rope.base:
            text = f"rotates with the base {base:,.8g} where the oracle has {rope.base:,.8g}{unscaled}"
            apply = phases.linear_rotation(replace(own, base=base).frequencies(dims) - theirs, gain)
            yield RopeFault(kinds.ROPE_FREQUENCY, {"base": base}, text, apply, digits + (own is not rope))
        if own.kind != "linear":
            scale, digits = _multiple(phases, own.frequencies(dims), theirs)
            text = f"multiplies its positions by {scale:.8g}{unscaled}"
            apply = phases.linear_rotation(scale * own.frequencies(dims) - theirs, gain)
            if scale not in (0, 1):
                yield RopeFault(kinds.ROPE_FREQUENCY, {"scale": scale}, text, apply, digits + (own is not rope))
    if rope.kind in ("llama3", "yarn"):

        def factor_cost(factors: Array) -> Array:
            return phases.slope_cost(np.stack([rope.with_factor(each).frequencies(dims) for each in factors]) - theirs)

        factor, digits = roundest(grid_minimize(factor_cost, np.geomspace(1, 256, 17), 7), factor_cost, slack)
        text = f"applies {rope.kind} scaling with the factor {factor:g} where the config has {rope.factor:g}"
        apply = phases.linear_rotation(rope.with_factor(factor).frequencies(dims) - theirs, phases.gain)
        if factor != rope.factor:
            yield RopeFault(kinds.ROPE_FREQUENCY, {"scale": 1 / factor, "factor": factor}, text, apply, digits)


def _multiple(phases: Phases, unit: Array, theirs: Array) -> tuple[float, int]:
    """Return the native's frequencies as a multiple of `unit`, and the digits of that multiple."""
    best = float(phases.weights @ (unit * (phases.slopes + theirs)) / max(phases.weights @ unit**2, 1e-300))
    if phases.slope_cost(-theirs) <= phases.slope_cost(best * unit - theirs) + phases.slack:
        return 0.0, 0
    return roundest(best, lambda scales: phases.slope_cost(scales[:, None] * unit - theirs), phases.slack)


def unwanted_rotation(phases: Phases, ropes: list[RopeSchedule]) -> Iterator[RopeFault]:
    """The model applies no RoPE in this layer, so the only fault is to apply one."""
    text, params = "applies RoPE, which the model leaves out there", {"unrotated_layer": True}
    for rope in ropes:
        yield RopeFault(
            kinds.ROPE_FREQUENCY, params, text, phases.linear_rotation(rope.frequencies(phases.pairing.dims))
        )
    if phases.is_rotated:
        yield RopeFault(kinds.ROPE_FREQUENCY, params, text, phases.linear_rotation(phases.slopes), FREE)


def free_frequencies(phases: Phases, ropes: list[RopeSchedule]) -> Iterator[RopeFault]:
    """No formula fits, but each pair still rotates at a steady rate."""
    slopes, weights = phases.slopes, phases.weights
    if phases.sample.positions.size < th.FREE_TABLE_ROWS or not phases.is_rotated:
        return
    apply = phases.linear_rotation(slopes, phases.gain)
    certain = slopes[weights > weights.max() / th.FAINT_PAIR]
    unrotated = not ropes and abs(slopes[0] + 1) < th.FIRST_PAIR_SLOPE
    if unrotated and (np.diff(certain) > -th.SLOPE_NOISE).all() and certain.max() < th.SLOPE_NOISE:
        yield RopeFault(kinds.ROPE_MISSING, {}, NOT_ROTATED, apply, FREE)
        return
    worst = int(np.argmax(weights * slopes**2))
    text = "rotates at other frequencies that fit no one base or scale "
    text += f"(pair {worst} by {slopes[worst]:+.3g} a position)"
    yield RopeFault(kinds.ROPE_FREQUENCY, {}, text, apply, FREE)


def pairings(
    sample: KeySample, ours: Pairing, theirs: Pairing, ropes: list[RopeSchedule], free: bool
) -> Iterator[RopeFault]:
    """Undo the oracle's rotation, and apply another one to other pairs."""

    def rotation_of(own: Array, other: Array, gain: float = 1.0) -> Rotation:
        def apply(keys: Array, positions: Array) -> Array:
            at = positions[:, None].astype(np.float64)
            return ours.rotate(theirs.rotate(keys, -at * other, 1 / gain), at * own, gain)

        return apply

    def cost_over(part: KeySample) -> Callable[[Array], Array]:
        def cost(bases: Array) -> Array:
            native, oracle = (np.broadcast_to(x[:1], (bases.size, *x.shape[1:])) for x in (part.native, part.oracle))
            own, other = (-part.positions[:, None] * PLAIN.frequencies(f.dims, bases)[:, None] for f in (ours, theirs))
            return np.asarray(np.square(ours.rotate(native, own) - theirs.rotate(oracle, other)).sum((1, 2)))

        return cost

    complexity = 0
    if not ropes:
        near, wide = cost_over(sample.rows(slice(6))), cost_over(sample.thinned(16))
        rough = grid_minimize(near, rounds=3)
        base = grid_minimize(wide, np.sort(np.append(rough * np.geomspace(0.8, 1.25, 9), ROUND_BASES)), 8)
        base, complexity = roundest(base, wide, th.FIT_SLACK * float(wide(np.array([base]))[0]))
        ropes = [RopeSchedule(base)]
    if ours.dims == theirs.dims:
        name, text = kinds.ROPE_PAIRING, f"rotates {ours} together, where the oracle rotates {theirs}"
    else:
        name = kinds.ROPE_FREQUENCY if ours.neighbours and theirs.neighbours else kinds.ROPE_PAIRING
        text = f"rotates {ours.dims} dims of each head, where the oracle rotates {theirs.dims}"
    params = {"pairing": "neighbours" if ours.neighbours else "halves", "dims": ours.dims}
    for rope in ropes:
        own, other = rope.frequencies(ours.dims), rope.frequencies(theirs.dims)
        if free:
            start = own if sample.positions[0] > 0 else np.zeros_like(own)
            own = other = _shared_frequencies(sample.rows(slice(128)), ours, theirs, start)
        yield RopeFault(name, params, text, rotation_of(own, other, rope.gain), FREE if free else complexity)


def _shared_frequencies(sample: KeySample, ours: Pairing, theirs: Pairing, start: Array) -> Array:
    """Find the frequencies at which both pairings give the same unrotated keys, by Gauss-Newton on ever more rows."""
    frequencies, pairs = start, start.size
    for most in (1, 1, 1, 2, 2, 4, 4, 8, 16, 32, 64, 256, math.inf, math.inf):
        part = sample.rows(sample.positions <= most)
        at = part.positions[:, None].astype(np.float64)
        undone, slopes = [], []
        for pairing, side in ((ours, part.native), (theirs, part.oracle)):
            undone.append(pairing.rotate(side, -at * frequencies))
            owner = np.zeros((side.shape[2], pairs))
            owner[pairing.halves[0]] = owner[pairing.halves[1]] = np.eye(pairs)
            slopes.append((at * pairing.rotate(undone[-1], np.full(pairs, -math.pi / 2)), owner))
        signed = [slopes[0], (-slopes[1][0], slopes[1][1])]
        normal = sum((p.T * (x * y).sum((0, 1))) @ q for x, p in signed for y, q in signed)
        gradient = sum((x * (undone[0] - undone[1])).sum((0, 1)) @ p for x, p in signed)
        damping = 1e-9 * np.trace(normal) + 1e-300
        if np.isfinite(damping) and np.isfinite(gradient).all():
            frequencies = frequencies - np.linalg.solve(normal + damping * np.eye(pairs), gradient)
    return frequencies
