"""Tell what a module computes from its inputs and outputs. Names only suggest which formulas to try.

A recipe builds an `Operation` from a running forward pass. One is accepted only if it gives the module's own numbers.
"""

import itertools
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from cacheoracle.reference.backend import is_array
from cacheoracle.reference.calls import Call, is_float
from cacheoracle.reference.editing.activations import ACTIVATIONS
from cacheoracle.reference.editing.forward import EditedRun
from cacheoracle.reference.editing.operations import (
    Activation,
    Attention,
    ExpertWeights,
    Norm,
    Operation,
    Rope,
    Site,
    causal_mask,
)
from cacheoracle.tensors.dtypes import Array

Recipe = Callable[[EditedRun, Call], Operation]

_EPSILON_NAMES = ("eps", "variance_epsilon", "epsilon", "_eps")
_GATE_NAMES = re.compile(r"gate|w1$|fc_0$|fc1$|up_proj$|fc$|fc_in$")
_SAME = 3e-5  # float32 kernels agree more closely than this, and the two GELUs differ by ten times as much


def same(found: Array, wanted: Array, tolerance: float = _SAME) -> bool:
    if found.size != wanted.size:
        return False
    found, wanted = (np.where(np.isfinite(each), each, 0).ravel().astype(np.float64) for each in (found, wanted))
    return bool(np.square(found - wanted).sum() <= tolerance**2 * np.square(wanted).sum())


def norm_recipes(module: Any) -> Iterator[Recipe]:
    name = next((name for name in _EPSILON_NAMES if isinstance(getattr(module, name, None), float)), None)

    def build(forward: EditedRun, call: Call, centered: bool, offset: float) -> Norm:
        arrays = (getattr(call.target, key, None) for key in ("weight", "bias"))
        weight, bias = (forward.adapter.to_numpy(each) if is_array(each) else None for each in arrays)
        x = forward.adapter.to_numpy(call.arrays[0])
        return Norm(x, getattr(call.target, str(name)), weight, bias, offset, centered)

    if name and "norm" in type(module).__name__.lower():
        for centered, offset in itertools.product((False, True), (0.0, 1.0)):
            yield partial(build, centered=centered, offset=offset)


def activation_recipes(siblings: dict[Site, int], width: int) -> Iterator[Recipe]:
    """Yield the ways in which earlier projections of these widths could give an input of `width`.

    The last one leaves the function open. It stands for an MLP whose activation is none of the known ones.
    """
    whole, half = slice(None), (slice(0, width), slice(width, None))
    plain = sorted((site for site in siblings if siblings[site] == width), key=lambda site: site.name != "gate_proj")
    sources: list[tuple[Site, slice, Site | None, slice]] = []
    if len(plain) in (1, 2) and len(plain) == len(siblings):
        sources += [(order[0], whole, [*order, None][1], whole) for order in itertools.permutations(plain)]
    for site in (site for site in siblings if siblings[site] == 2 * width and len(siblings) == 1):
        cuts = half, half[::-1], (slice(0, None, 2), slice(1, None, 2)), (slice(1, None, 2), slice(0, None, 2))
        sources += [(site, gate, site, up) for gate, up in cuts]

    def build(forward: EditedRun, call: Call, source: Any, function: str | None) -> Activation:
        gate, gate_cut, up, up_cut = source
        factor = None if up is None else forward.earlier(up)[1][..., up_cut]
        return Activation(forward.earlier(gate)[1][..., gate_cut], factor, function)

    for source, function in itertools.product(sources, ACTIVATIONS):
        if function != "identity":
            yield partial(build, source=source, function=function)
    if sources and _GATE_NAMES.search(sources[0][0].name):
        yield partial(build, source=sources[0], function=None)


def attention_recipes(module: Any, ropes: list[Site], siblings: dict[Site, int]) -> Iterator[Recipe]:
    """Yield the ways to read attention that is written out in plain array operations, as in Gemma 2."""

    def build(forward: EditedRun, call: Call, source: Site) -> Attention:
        if forward.step.start:
            raise ValueError("This attention also reads cached rows, which no module gives.")
        queries, keys = (forward.earlier(site)[1] for site in ropes)
        batch, heads, rows = keys.shape[:3]
        values = forward.earlier(source)[1].reshape(batch, rows, heads, -1).swapaxes(1, 2)
        cap = getattr(module, "attn_logit_softcapping", None)
        return Attention(queries, keys, values, module.scale, causal_mask(rows, rows), softcap=cap)

    if len(ropes) == 2 and ropes[0].kind is Rope and isinstance(getattr(module, "scale", None), float):
        yield from (partial(build, source=site) for site in siblings if site.name.startswith("v"))


def expert_recipe(forward: EditedRun, call: Call, output: Array, block: Any, block_output: Array) -> Recipe | None:
    """Return how a block weights the experts that `call` ran, if it is by a softmax or a sigmoid of one projection."""
    to_numpy = forward.adapter.to_numpy
    chosen = to_numpy(call.arrays[1]).astype(np.intp)
    chosen = chosen.reshape(-1, chosen.shape[-1])
    if len(call.arrays) == 3:
        weights = to_numpy(call.arrays[2]).reshape(chosen.shape)
    elif output.size == chosen.size * block_output.shape[-1]:
        weights = _shares(forward, output.reshape(*chosen.shape, -1), block_output, call)
    else:
        return None

    def build(forward: EditedRun, call: Call, router: Any, scoring: str, normalized: bool, factor: float) -> Operation:
        x, picked = to_numpy(call.arrays[0]), to_numpy(call.arrays[1]).astype(np.intp)
        weight = forward.structure.linears.get(id(router))
        rows = x.reshape(-1, x.shape[-1])
        logits = weight.product(rows, slice(None)) if weight else forward.adapter.product(rows, router.weight)
        if is_array(bias := getattr(router, "bias", None)):
            logits = logits + to_numpy(bias)
        return ExpertWeights(logits, picked.reshape(len(logits), -1), scoring, normalized, factor)

    for path, router in block.named_modules():
        stored = forward.structure.linears.get(id(router)) or getattr(router, "weight", None)
        shape = tuple(getattr(stored, "shape", ()))
        if not re.search("gate|router", path) or shape[1:] != call.arrays[0].shape[-1:] or shape[0] <= chosen.max():
            continue
        for scoring, normalized in itertools.product(("softmax", "sigmoid"), (False, True)):
            recipe = partial(build, router=router, scoring=scoring, normalized=normalized)
            plain = recipe(forward, call, factor=1.0).run()
            if same(plain * (factor := float(f"{weights.sum() / plain.sum():.4g}")), weights, 2e-3):
                return partial(recipe, factor=factor)
    return None


def _shares(forward: EditedRun, outputs: Array, total: Array, call: Call) -> Array:
    """Solve for each expert's weight in the block's output. Shared experts are further terms of that sum."""
    prefix = forward.stack[-1][0] if forward.stack else ""
    others = [
        forward.adapter.to_numpy(result).reshape(len(outputs), 1, -1)
        for (path, _), (_, result) in forward.seen.items()
        if "shared" in path.rpartition(".")[2] and path.startswith(prefix) and tuple(result.shape) == total.shape
    ]
    terms = np.concatenate([outputs, *others], 1).astype(np.float64).swapaxes(1, 2)
    return np.asarray((np.linalg.pinv(terms) @ total.reshape(len(outputs), -1, 1))[:, : outputs.shape[1], 0])


def calls_experts(call: Call) -> bool:
    """Return whether a module is given rows, the experts chosen for each, and perhaps their weights."""
    arrays = call.arrays
    if len(arrays) not in (2, 3) or not is_float(arrays[0]) or "int" not in str(arrays[1].dtype):
        return False
    return arrays[1].ndim > 1 and re.search("switch|expert", type(call.target).__name__.lower()) is not None


def accepted(
    recipes: Iterator[Recipe], forward: EditedRun, call: Call, wanted: Array
) -> tuple[Recipe, Operation] | None:
    for recipe in recipes:
        try:
            operation = recipe(forward, call)
            if isinstance(operation, Activation) and operation.function is None:
                return recipe, operation
            found = operation.run()
        except ValueError:  # the shapes do not fit this reading
            continue
        if same(found.swapaxes(1, 2) if isinstance(operation, Attention) else found, wanted):
            return recipe, operation
    return None
