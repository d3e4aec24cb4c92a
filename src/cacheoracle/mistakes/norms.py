"""Mistakes in norms: the epsilon, the gain, the formula, and a norm that is left out."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from cacheoracle.causes import kinds
from cacheoracle.mistakes.mistake import Mistake, Model, Parameter, by_path, distinct_groups
from cacheoracle.reference.editing.operations import Norm, Site
from cacheoracle.text import some


def mistakes(model: Model) -> Iterator[Mistake]:
    norms = model.structure.find(Norm)
    for eps in dict.fromkeys(norm.eps for norm in norms.values() if norm.eps > 0):
        guesses = tuple(guess for guess in (10 * eps, eps / 10, 1e-5, 1e-6, 1e-3, 1e-12) if guess != eps)
        for label, sites in _groups(model, [site for site in norms if norms[site].eps == eps]):
            text = f"uses the epsilon {{}} in {label}, where the model has {eps:g}"
            change = lambda norm, value: replace(norm, eps=value)  # noqa: E731
            yield Mistake(kinds.NORM_EPS, text, sites, change, parameter=Parameter("eps", eps, guesses, power=1))

    for offset in (0, 1):
        weighted = [site for site, norm in norms.items() if norm.weight is not None and norm.gain_offset == offset]
        for label, sites in _groups(model, weighted):
            for other in (offset - 1, offset + 1):
                text = f"multiplies by {_gain(other)} in {label}, where the model has {_gain(offset)}"
                yield Mistake(kinds.NORM_GAIN, text, sites, partial(replace, gain_offset=other))
    for label, sites in _groups(model, [site for site, norm in norms.items() if norm.weight is not None]):
        yield Mistake(kinds.NORM_GAIN, f"leaves out the gain of {label}", sites, partial(replace, weight=None))

    for label, sites in _groups(model, list(norms)):
        if len(by_path(sites)) <= 2:
            yield Mistake(kinds.STEP_SKIPPED, f"leaves out {label}", sites, lambda norm: norm.then(lambda _: norm.x))

    for label, sites in _groups(model, list(norms), singly=False):
        for centered, text in ((False, "subtracts the mean in"), (True, "does not subtract the mean in")):
            chosen = [site for site in sites if norms[site].centered == centered]
            yield Mistake(kinds.NORM_FORMULA, f"{text} {label}", chosen, partial(replace, centered=not centered))
        yield Mistake(kinds.NORM_FORMULA, f"divides by n - 1 in {label}", sites, partial(replace, unbiased=True))
        text = f"adds epsilon outside the root in {label}"
        yield Mistake(kinds.NORM_FORMULA, text, sites, partial(replace, eps_outside=True))


def _groups(model: Model, sites: list[Site], singly: bool = True) -> Iterator[tuple[str, list[Site]]]:
    """Yield the sets of norms that a port is likely to treat alike."""
    inner = [site for site in sites if site.layer is not None and "." in site.path]
    per_head = [site for site in inner if re.search(r"(^|_)([qk]|query|key)_?(layer)?_?norm", site.name)]
    ends = {branch.end[:2] for branch in model.structure.branches}
    whole = len(sites) == len(model.structure.find(Norm))
    groups = (
        {"every norm" if whole else some(list(by_path(sites)), 4): sites} if whole or len(by_path(sites)) > 1 else {}
    )
    groups |= {
        "the query and key norms": per_head,
        "the norms of the residual stream": [site for site in sites if site not in inner],
        "the final norm": [site for site in sites if site.layer is None][-1:],
    }
    if singly:
        groups |= by_path(sites)
        groups["the norms after attention and the MLP"] = [site for site in sites if site[:2] in ends]
    groups["the layers' norms"] = [site for site in sites if site.layer is not None]
    return distinct_groups(groups)


def _gain(offset: int) -> str:
    return {-1: "w - 1", 0: "w"}.get(offset, f"{offset} + w")
