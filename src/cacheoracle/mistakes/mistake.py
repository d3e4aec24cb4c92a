"""A mistake, and the facts about a model from which the catalogue derives its mistakes."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from cacheoracle.reference.editing.adapter import Change
from cacheoracle.reference.editing.forward import Edit
from cacheoracle.reference.editing.operations import Attention, ExpertWeights, Operation, Rope, Site
from cacheoracle.reference.editing.structure import Structure
from cacheoracle.tensors.config import ModelConfig
from cacheoracle.tensors.dtypes import Array, DType


@dataclass(frozen=True)
class Parameter:
    """A number of a mistake that is fitted to the engine's data."""

    name: str
    correct: float  # the value at which there is no mistake
    guesses: tuple[float, ...]  # the first lies near `correct`, and the others are values that ports often have
    power: float = 0  # the effect is nearly linear in this power of the value; 0 stands for the logarithm
    bounds: tuple[int, int] | None = None  # set for a whole number

    def to_axis(self, value: float) -> float:
        return float(value**self.power) if self.power else math.log(value)

    def from_axis(self, place: float) -> float:
        return float(max(place, 1e-30) ** (1 / self.power)) if self.power else math.exp(min(max(place, -60), 60))


@dataclass(frozen=True, eq=False)
class Mistake:
    id: str  # the cause id
    text: str  # completes "The engine ...", with {} for the parameter's value
    sites: Iterable[Site] = ()
    change: Callable[..., Operation] | None = None  # takes the operation, and then the parameter's value if it has one
    params: Mapping[str, Any] = field(default_factory=dict)
    parameter: Parameter | None = None
    value: float | None = None
    config: Change | None = None  # for a mistake that is made by changing the config
    config_key: str | None = None
    config_value: Any = None  # what the config states for that key
    rounding: Callable[[Any], Operation] | None = None  # an edit that stands for further rounding noise of this engine
    by_layer: bool = True  # a port can make it in some layers alone
    positions: range | None = None  # set where only the last tokens have it, as those of the decode steps do

    def __post_init__(self) -> None:
        object.__setattr__(self, "sites", tuple(self.sites))
        if self.parameter and self.value is None:
            object.__setattr__(self, "value", self.parameter.guesses[0])

    @cached_property
    def layers(self) -> list[int]:
        return sorted({site.layer for site in self.sites if site.layer is not None})

    @property
    def description(self) -> str:
        text = self.text.replace("{}", f"{self.value:,.7g}") if self.parameter else self.text
        return f"{text}, from position {self.positions.start} on" if self.positions else text

    def first_step(self, structure: Structure) -> int:
        """Return the first step whose result the mistake can change."""
        if self.config or not structure.steps or not structure.before_layers.isdisjoint(self.sites):
            return 0
        return structure.steps.index(self.layers[0]) if self.layers else len(structure.steps)

    def with_value(self, value: float) -> "Mistake":
        return replace(self, value=value)

    def in_layers(self, layers: Iterable[int]) -> "Mistake":
        wanted = set(layers)
        return replace(self, sites=[site for site in self.sites if site.layer in wanted])

    def from_position(self, start: int, tokens: int) -> "Mistake":
        return replace(self, positions=range(start, tokens))

    def edits(self, noisy: bool = False) -> list[Edit]:
        if self.change is None:
            return []
        edit = Edit(tuple(self.sites), self._apply)
        return [edit, Edit(edit.sites, self.rounding)] if noisy and self.rounding else [edit]

    def _apply(self, operation: Operation) -> Operation:
        assert self.change is not None
        changed, positions = (
            self.change(operation, self.value) if self.parameter else self.change(operation),
            self.positions,
        )
        if positions is None:
            return changed

        def in_last_rows(result: Array) -> Array:
            axis = (
                result.ndim - 2 if isinstance(operation, Attention | Rope) or result.shape[-2] == positions.stop else 1
            )
            rows = np.arange(positions.stop - result.shape[axis], positions.stop)
            if result.ndim < 3 or rows[0] < 0:
                raise ValueError("The rows of this operation are not in the order of the tokens.")
            return np.where(
                (rows >= positions.start).reshape(-1, *[1] * (result.ndim - axis - 1)), result, operation.run()
            )

        return changed.then(in_last_rows)


@dataclass(frozen=True)
class Model:
    """The reference's model and prompt, and what the engine's dump has already shown."""

    structure: Structure
    config: ModelConfig
    raw_config: Mapping[str, Any]
    with_config: Callable[[Mapping[str, Any]], Change | None]
    tokens: int
    dtype: DType  # in which the engine computes
    first_bad_position: int | None = None
    guesses: Mapping[str, float] = field(default_factory=dict)  # parameters that `diff` has read from the dump
    shows_keys: bool = False  # the dump holds keys

    def guess(self, name: str) -> tuple[float, ...]:
        return (self.guesses[name],) if name in self.guesses else ()


def by_path(sites: Iterable[Site]) -> dict[str, list[Site]]:
    """Group the sites that are the same place in different layers."""
    groups: dict[str, list[Site]] = {}
    for site in sites:
        groups.setdefault(site.path.removesuffix("()"), []).append(site)
    return groups


def distinct_groups(groups: Mapping[str, Iterable[Site]]) -> Iterator[tuple[str, list[Site]]]:
    """Yield each group that is neither empty nor the same as an earlier one, with its label."""
    seen: set[frozenset[Site]] = {frozenset()}
    for label, sites in groups.items():
        members = list(sites)
        if frozenset(members) not in seen:
            seen.add(frozenset(members))
            yield label, members


def kinds_of_layers(structure: Structure) -> list[list[int]]:
    """Return the sets of layers that are alike in their attention or in their MLP, where there are several kinds."""
    windows = {site.layer: each.window or 0 for site, each in structure.find(Attention).items()}
    routed = {site.layer for site in structure.find(ExpertWeights)}
    kinds: dict[tuple[str, object], list[int]] = {}
    for layer in dict.fromkeys(structure.steps):
        for kind in ("window", windows.get(layer)), ("experts", layer in routed):
            kinds.setdefault(kind, []).append(layer)
    return [list(layers) for layers in dict.fromkeys(map(tuple, kinds.values()))]
