"""What is known about one stage at a point in the search."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from cacheoracle.causes import kinds
from cacheoracle.causes import thresholds as th
from cacheoracle.causes.analysis import ErrorAnalysis
from cacheoracle.causes.findings import Cause, DiffInputs
from cacheoracle.causes.measured_noise import MeasuredNoise
from cacheoracle.causes.noise import NoiseLimit, NoiseModel
from cacheoracle.causes.pair import TensorPair
from cacheoracle.causes.profile import measure_errors
from cacheoracle.causes.reading import spread_rows
from cacheoracle.tensors.config import ModelConfig

_CHOOSES = re.compile(r"pool|rout|expert|moe|top_?k|argmax|gate[._](scores|logits|probs)", re.IGNORECASE)
MOST_ROWS = 1 << 19  # in one profile, which keeps a few numbers for each


class Budget:
    """The work that one explanation may still do. It counts elements, not seconds, so that answers repeat."""

    def __init__(self, sample: int) -> None:
        self.sample = min(max(sample, 1 << 15), 1 << 22)  # elements of each tensor
        self.left = {"bit tests": 1 << 30, "comparisons": 1 << 26, "searches": 24, "analyses": 1024}

    def spend(self, account: Literal["bit tests", "comparisons", "searches", "analyses"], amount: int = 1) -> bool:
        if self.left[account] < amount:
            return False
        self.left[account] -= amount
        return True


@dataclass(frozen=True)
class StageState:
    """Only the budget changes in place. The search makes a new state from each thing that it learns."""

    inputs: DiffInputs
    budget: Budget
    measured: MeasuredNoise | None
    noise: NoiseModel
    pairs: Mapping[str, TensorPair]  # in order of computation, with the layout faults found so far undone
    caches: Mapping[str, list[str]]  # the names of the keys and values of each `TensorPair.cache`
    tainted_from: Mapping[str, int]  # the position from which a tensor is downstream of a cause
    other_history: bool  # tainted rows may be any distance from the oracle's
    causes: tuple[Cause, ...] = ()
    known: frozenset[str] = frozenset()  # the ids of those causes
    settled: frozenset[str] = frozenset()  # tensors in which nothing is left to explain
    origins: Mapping[str, int] = field(default_factory=dict)  # those that a defect settled, with its position
    defects: int = 0
    largest_damage: float = 0.0  # the largest error that a known cause has left
    last_clean: TensorPair | None = None
    keys_error: float | None = None  # of the last clean keys that were not equal

    @property
    def config(self) -> ModelConfig:
        return self.inputs.config

    def analyse(self, pair: TensorPair, noise: NoiseLimit | None = None) -> ErrorAnalysis:
        """Read all rows if the budget allows. Otherwise read a sample, with the rows that the comparison lists."""
        found, elements = pair.comparison, self.budget.sample
        if found and found.differing == len(found.elements):
            elements = min(elements, 1 << 18)
        listed = [pair.row_of(each.index) for each in found.elements] if found else []
        profile = measure_errors(pair, spread_rows(pair.rows, min(max(elements // pair.width, 8), MOST_ROWS), listed))
        if noise is None:
            noise = self.noise.with_precision(pair, profile).limit_for(pair)
            if self.measured:
                noise = self.measured.limit_for(pair, profile.spans, noise)
            noise = noise.scaled(th.SECOND_CAUSE) if self.known - kinds.HARMLESS else noise
        return ErrorAnalysis(pair, profile, noise)

    def layer_of(self, pair: TensorPair) -> list[TensorPair]:
        """Return the keys and values of the pair's layer. Values come first, since no rotation has touched them."""
        mates = (self.pairs[name] for name in self.caches[pair.cache]) if pair.role else ()
        fitting = [each for each in mates if each.numeric and each.rows == pair.rows]
        return sorted(fitting, key=lambda each: each.role != "values") or [pair]

    def analyse_layer(self, analysis: ErrorAnalysis) -> list[ErrorAnalysis]:
        return [analysis if x.name == analysis.pair.name else analysis.of(x) for x in self.layer_of(analysis.pair)]

    def badly_wrong_tensors(self, analysis: ErrorAnalysis) -> list[ErrorAnalysis]:
        """Return the tensors of the layer whose data may be misplaced. A second fault may spoil only one of them."""
        return [each for each in self.analyse_layer(analysis) if each.damage and each.profile.by_row.max() > th.GROSS]

    def shared_damage(self, analysis: ErrorAnalysis) -> tuple[list[ErrorAnalysis], list[str]]:
        """Return the layer's tensors that are damaged alike, and the names of keys that have a fault of their own."""
        layer, worse = self.analyse_layer(analysis), []
        if len(layer) > 1 and layer[0].damage and layer[0].pair.role == "values":
            shared = th.OWN_FAULT * np.maximum(layer[0].profile.by_row, analysis.damaged_row)
            fewest = max(shared.size / th.OWN_FAULT_ROWS, 3)
            worse = [x for x in layer if np.count_nonzero(x.profile.by_row > shared) >= fewest]
        return [each for each in layer if each not in worse], [each.pair.name for each in worse]

    def downstream(self, pair: TensorPair, position: int = 0) -> dict[str, int]:
        """Return what is computed from the pair, and from which position. No row depends on a later position."""
        names = list(self.pairs)
        later = (self.pairs[name] for name in names[names.index(pair.name) + 1 :])
        causal = pair.positional and pair.layer is not None
        return {
            each.name: position if causal and each.positional and not each.key.mtp else 0
            for each in later
            if not (pair.role and each.role and each.cache == pair.cache)
        }

    def may_tie_before(self, pair: TensorPair) -> bool:
        """Return whether the config, or the name of a probe, shows a router or a pooling before this tensor."""
        own_layer = pair.layer if pair.role or pair.layer is None else pair.layer + 1  # a probe may follow its MLP
        if self.config.routes_before(None if pair.key.mtp else own_layer):
            return True
        earlier = (x for x in self.inputs.oracle.tensors if own_layer is None or x.layer is None or x.layer < own_layer)
        return any(_CHOOSES.search(tensor.name) for tensor in earlier)

    def clean_prefix_length(self, pair: TensorPair) -> int:
        """Return how many leading rows no known cause has reached."""
        position = self.tainted_from.get(pair.name)
        return pair.rows if position is None else min(pair.positions.rows_before(position), pair.rows)
