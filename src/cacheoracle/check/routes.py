"""Find the other correct way of computing, if there is one, that gives every bit of the engine's dump."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from cacheoracle.check.observations import Observation
from cacheoracle.errors import CacheOracleError
from cacheoracle.pin.plan import steps_of
from cacheoracle.progress import progress
from cacheoracle.reference.editing.adapter import Adapter, Change
from cacheoracle.tensors.dump import Dump

Prefill = Callable[..., Dump]  # `exact_prefill`, but for its steps, changes and layers


@dataclass(frozen=True)
class Route:
    steps: tuple[int, ...]
    changes: tuple[Change, ...] = ()
    texts: tuple[str, ...] = ()  # each completes "The engine ..."


def find_route(
    adapter: Adapter, prefill: Prefill, observations: Sequence[Observation], oracle: Dump, steps: tuple[int, ...]
) -> tuple[Route, Dump] | None:
    """Keep each variant that makes the first unequal tensor equal, until all are. A run stops at that tensor."""
    route, variants = Route(steps), adapter.routes()
    with progress("Trying other correct routes"):
        while unequal := _first_unequal(observations, oracle):
            wanted = [each for each in observations if each.moment <= unequal[0].moment]
            wanted = wanted[: wanted.index(unequal[0]) + 1]
            others = [
                Route(route.steps, (*route.changes, change), (*route.texts, text))
                for text, change in variants.items()
                if text not in route.texts
            ]
            if route.steps == steps:
                splits = _splits(sum(steps), unequal[1])
                others += [
                    Route(split, route.changes, (*route.texts, text))
                    for split, text in splits.items()
                    if split != steps
                ]
            for other in others:
                try:
                    if not _first_unequal(wanted, prefill(other.steps, other.changes, unequal[0].moment[0] + 1)):
                        route, oracle = other, prefill(other.steps, other.changes, None)
                        break
                except CacheOracleError:  # the model cannot run in this way
                    continue
            else:
                return None
            if _first_unequal(wanted, oracle):
                return None
    return (route, oracle) if route.texts else None


def _first_unequal(observations: Sequence[Observation], dump: Dump) -> tuple[Observation, int] | None:
    """Return the first tensor with another value than the engine's, and the first position at which it has."""
    tensors = {tensor.name: tensor for tensor in dump.tensors}
    for each in observations:
        try:
            unequal = (each.rows({each.name: tensors[each.name].values()}) != each.native).any(1)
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
