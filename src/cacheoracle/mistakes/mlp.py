"""Mistakes in an MLP's activation, and in the weighting of experts."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from cacheoracle.causes import kinds
from cacheoracle.mistakes.mistake import Mistake, Model, Parameter, by_path, distinct_groups
from cacheoracle.reference.editing.activations import sigmoid
from cacheoracle.reference.editing.operations import Activation, ExpertWeights
from cacheoracle.tensors.dtypes import Array

_TITLES = {
    "silu": "SiLU",
    "gelu": "exact GELU",
    "gelu_tanh": "tanh GELU",
    "quick_gelu": "quick GELU",
    "relu": "ReLU",
    "relu2": "squared ReLU",
    "sigmoid": "a sigmoid",
    "identity": "no activation",
}
# These lie between the named functions, so that one which is only near a name does not get that name.
_FAMILIES: dict[str, tuple[str, Parameter, Callable[[Array, float], Array]]] = {
    "swish": ("x * sigmoid({} x) as its activation", Parameter("beta", None, (1.3,)), lambda x, k: x * sigmoid(k * x)),
    "leaky_relu": (
        "a leaky ReLU with the slope {}",
        Parameter("slope", None, (0.05,), power=1),
        lambda x, slope: np.where(x > 0, x, np.float32(slope) * x),
    ),
}


_MEMBERS: dict[tuple[str | None, ...], float] = {
    ("swish", "silu"): 1,
    ("swish", "quick_gelu"): 1.702,
    ("leaky_relu", "relu"): 0,
}


def mistakes(model: Model) -> Iterator[Mistake]:
    activations = model.structure.find(Activation)
    groups = {"": list(activations)} | {f" before {path}": sites for path, sites in by_path(activations).items()}
    groups[" outside the routed experts"] = [
        site for site, each in activations.items() if each.x.ndim == 3 and each.x.shape[1] == model.tokens
    ]
    for place, sites in distinct_groups(groups):
        own = {activations[site].function for site in sites}
        theirs = " and ".join(sorted(_TITLES.get(str(name), "an activation of its own") for name in own))
        for name, title in _TITLES.items():
            if own != {name}:
                text = f"uses {title}{place} where the model has {theirs}"
                yield Mistake(kinds.ACTIVATION, text, sites, partial(replace, function=name), {"activation": name})
    for name, (text, parameter, formula) in _FAMILIES.items():
        change, own = partial(_with_formula, formula), {each.function for each in activations.values()}
        parameter = replace(parameter, correct=_MEMBERS.get((name, *own)))
        yield Mistake(kinds.ACTIVATION, f"uses {text}", activations, change, {"activation": name}, parameter)
    yield from _expert_mistakes(model)


def _with_formula(formula: Callable[[Array, float], Array], activation: Activation, value: float) -> Activation:
    return replace(activation, x=formula(activation.x, value), function="identity")


def _expert_mistakes(model: Model) -> Iterator[Mistake]:
    routers = model.structure.find(ExpertWeights)
    if not routers:
        return
    own = next(iter(routers.values()))
    text = "does not renormalise" if own.normalized else "renormalises"
    yield Mistake(
        kinds.EXPERT_WEIGHTS,
        f"{text} the chosen experts' weights",
        routers,
        partial(replace, normalized=not own.normalized),
    )
    for scoring in sorted({"softmax", "sigmoid", "logits"} - {own.scoring}):
        for normalized in (own.normalized, not own.normalized):
            how = "their raw logits" if scoring == "logits" else f"a {scoring}"
            text = (
                f"weights the experts by {how}, {'' if normalized else 'not '}renormalised, "
                f"where the model has a {own.scoring}"
            )
            yield Mistake(kinds.EXPERT_WEIGHTS, text, routers, partial(replace, scoring=scoring, normalized=normalized))
    equally = partial(replace, scoring="equal", normalized=True)
    yield Mistake(kinds.EXPERT_WEIGHTS, "gives the chosen experts equal weights", routers, equally)
    if own.chosen.shape[-1] > 1:
        yield Mistake(kinds.EXPERT_WEIGHTS, "uses one expert too few for each token", routers, _without_weakest)
    yield Mistake(
        kinds.EXPERT_WEIGHTS,
        "multiplies the routed experts' weights by {}",
        routers,
        lambda weights, value: replace(weights, factor=weights.factor * value),
        parameter=Parameter("factor", 1, (1.05, 1 / own.factor, 0.5, 2), power=1),
    )


def _without_weakest(weights: ExpertWeights) -> ExpertWeights:
    def drop(shares: np.ndarray) -> np.ndarray:
        kept = np.where(shares == shares.min(-1, keepdims=True), 0, shares)
        return kept * (shares.sum(-1, keepdims=True) / kept.sum(-1, keepdims=True)) if weights.normalized else kept

    return weights.then(drop)
