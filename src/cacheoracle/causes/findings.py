"""What goes into an explanation, and what comes out."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from cacheoracle.compare.comparison import Comparison
from cacheoracle.compare.context import StateDifference, TokenDifference
from cacheoracle.tensors.config import ModelConfig
from cacheoracle.tensors.dump import Dump

Proof = Literal["exact", "fit", "pattern"]


@dataclass(frozen=True)
class DiffInputs:
    native: Dump
    oracle: Dump
    comparisons: list[Comparison]  # every pair, equal or not, in order of computation
    tokens: TokenDifference | None
    state: list[StateDifference]
    floor: Dump | None = None  # the reference run in another precision, which shows the oracle's own noise

    @cached_property
    def config(self) -> ModelConfig:
        return (self.oracle if self.oracle.config else self.native).model_config


@dataclass(frozen=True)
class Cause:
    id: str  # one of `kinds.KINDS`
    proof: Proof
    params: dict[str, Any] = field(default_factory=dict)  # they describe the native side
    stage: str | None = None
    tensor: str | None = None  # where it arises
    summary: str = ""  # what was found
    advice: str = ""  # what to look for in the engine
    residual: float | None = None  # the relative L2 error that the replay leaves
    flag: str | None = None  # declares the difference, where it is only one of representation
    details: dict[str, Any] = field(default_factory=dict)  # further JSON facts


@dataclass(frozen=True)
class Explanation:
    causes: list[Cause] = field(default_factory=list)  # in the order in which they arise, each id once
    floors: dict[tuple[str | None, str], float] = field(default_factory=dict)  # relative L2 noise, by stage and tensor
    notes: list[str] = field(default_factory=list)  # such as the one line for all that lies downstream
    limits: dict[tuple[str | None, str], float] = field(default_factory=dict)  # the error above which one is a defect
