"""The error by depth, against the noise floor."""

from collections.abc import Callable

from cacheoracle.compare.comparison import Comparison
from cacheoracle.experiments.sweep.spread import finite_l2
from cacheoracle.judge.result import Result
from cacheoracle.report.grid import BITS_ONLY, EQUAL, HASH_ONLY, NON_FINITE, row_name
from cacheoracle.report.html.plot import Plot, plot
from cacheoracle.report.probes import holds_probes
from cacheoracle.report.sentences import defects, origin

_LINES = "probes", "keys", "values", "other tensors"


def error_of(found: Comparison) -> float:
    """Return the relative L2 error, or one of the grid's codes. Equal chunks are taken to be of the same size."""
    if not found.differing:
        return EQUAL if found.differing == 0 else HASH_ONLY
    if found.non_finite:
        return NON_FINITE
    if not found.error_squares:
        return BITS_ONLY
    return finite_l2(found.error_squares / found.pair.b.size, found.scale * found.scale)


def depth_plot(result: Result, stage: str | None) -> Plot | None:
    """Plot a cache's keys, values and other tensors by layer, or probes in order of execution."""
    found = [each.comparison for each in result.outcomes if each.comparison.pair.stage == stage]
    found = [each for each in found if each.pair.oracle.dtype.is_float or each.pair.oracle.role]  # no token ids
    if len(found) < 2 or not any(error_of(each) > 0 for each in found):
        return None
    probes = holds_probes(result)
    places: dict[str, list[Comparison]] = {}
    for each in found:
        places.setdefault(each.pair.name if probes else row_name(each), []).append(each)

    def line_of(each: Comparison) -> str:
        return "probes" if probes else each.pair.oracle.role or "other tensors"

    def worst(measure: Callable[[Comparison], float | None], line: str | None = None) -> list[float | None]:
        groups = ([measure(each) for each in group if line in (None, line_of(each))] for group in places.values())
        return [max((value for value in group if value is not None), default=None) for group in groups]

    explanation, source = result.explanation, origin(result)
    defect = bool(defects(result))
    return plot(
        "" if probes else "layer",
        list(places),
        {line: worst(error_of, line) for line in _LINES if line in set(map(line_of, found))},
        noise=worst(lambda each: explanation.floors.get((stage, each.pair.name))),
        limit=worst(lambda each: explanation.limits.get((stage, each.pair.name))),
        marks=[(at, "origin", "origin") for at, group in enumerate(places.values()) if defect and source in group],
    )
