"""Find the other correct way of computing, if there is one, that gives every bit of the engine's dump."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from cacheoracle.causes import kinds
from cacheoracle.causes.findings import Cause
from cacheoracle.compare.comparison import Comparison
from cacheoracle.diagnose.observations import Observation, values_of
from cacheoracle.errors import CacheOracleError
from cacheoracle.pin.plan import Plan, steps_of
from cacheoracle.progress import progress
from cacheoracle.reference.editing.adapter import Adapter, Change
from cacheoracle.reference.editing.run import Run
from cacheoracle.reference.editing.structure import Moment
from cacheoracle.tensors.dump import Dump


@dataclass(frozen=True)
class Route:
    steps: tuple[int, ...]  # of the prefill
    changes: tuple[Change, ...] = ()
    texts: tuple[str, ...] = ()  # each completes "The engine ..."


def find_route(
    adapter: Adapter,
    exact: Callable[[Plan, Run], Dump],
    observations: Sequence[Observation],
    oracle: Dump,
    plan: Plan,
    run: Run,
) -> tuple[Route, Dump] | None:
    """Keep each variant that makes the first unequal tensor equal, until all are. A run stops after that tensor."""
    route, variants = Route(plan.prefill_steps), adapter.routes()

    def dump(route: Route, stop: Moment | None = None) -> Dump:
        return exact(replace(plan, prefill_steps=route.steps), replace(run, changes=route.changes, stop=stop))

    with progress("Trying other correct routes"):
        while unequal := _first_unequal(observations, oracle):
            wanted, moment = observations[: observations.index(unequal[0]) + 1], unequal[0].moment
            others = [
                Route(route.steps, (*route.changes, change), (*route.texts, text))
                for text, change in variants.items()
                if text not in route.texts
            ]
            if route.steps == plan.prefill_steps and not moment.stage:
                splits = _splits(len(plan.tokens), unequal[1]).items()
                others += [
                    Route(split, route.changes, (*route.texts, text)) for split, text in splits if split != route.steps
                ]
            for other in others:
                try:
                    if not _first_unequal(wanted, dump(other, Moment(moment.stage, moment.depth + 1))):
                        route, oracle = other, dump(other)
                        break
                except CacheOracleError:  # the model cannot run in this way
                    continue
            else:
                return None
            if _first_unequal(wanted, oracle):
                return None
    return (route, oracle) if route.texts else None


def route_cause(route: Route, plan: Plan, first: Comparison | None) -> Cause:
    return Cause(
        kinds.ROUTE,
        "exact",
        {"steps": list(route.steps)} if route.steps != plan.prefill_steps else {},
        first.pair.stage if first else None,
        first.pair.name if first else None,
        f"The engine is right, and takes another route: it {' and '.join(route.texts)}.",
        "When the reference does the same, every bit is equal. Make the engine do as it does to get its bits.",
        0.0,
        "--tolerance noise",
        {"route": list(route.texts)},
    )


def _first_unequal(observations: Sequence[Observation], dump: Dump) -> tuple[Observation, int] | None:
    """Return the first tensor with another value than the engine's, and the first position at which it has."""
    tensors = {(tensor.stage, tensor.name): tensor for tensor in dump.tensors}
    for each in observations:
        try:
            unequal = (
                each.rows({each.place: values_of(tensors[each.stage, each.name], each.columns)}) != each.native
            ).any(1)
        except (KeyError, ValueError, IndexError):
            return each, 0
        if unequal.any():
            return each, int(each.positions[np.argmax(unequal)])
    return None


def _splits(count: int, first_unequal: int) -> dict[tuple[int, ...], str]:
    splits: dict[tuple[int, ...], str] = {(count,): "prefills the prompt in one forward"}
    for size in (2048, 512, 256, 128, 64, 32, 16, 8, *[first_unequal] * (first_unequal > 1), 1):
        splits.setdefault(
            steps_of(count, size), f"prefills in steps of {size} tokens" if size > 1 else "feeds one token at a time"
        )
    for first in {count - 1, first_unequal} - {-1, 0}:
        splits.setdefault((first, *[1] * (count - first)), f"prefills {first} tokens, and feeds the rest one at a time")
        splits.setdefault((first, count - first), f"prefills {first} tokens, and then the other {count - first}")
    return splits
