"""The path that a run walks, so that another engine can walk the same one."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from cacheoracle import schema
from cacheoracle.errors import CacheOracleError
from cacheoracle.files import read_json
from cacheoracle.pin.settings import GENERATE
from cacheoracle.pin.tokens import checked_tokens
from cacheoracle.schema import Rule, Table
from cacheoracle.tensors.names import STAGES

FORMAT = "cacheoracle-plan"
VERSION = 1
GENERATE_STEP = 2048
ROLLBACKS = ("trim", "replay")
_NEEDS = {
    "cold-prefill": ("tokens",),
    "verify": ("drafts", "accepted"),
    "cold": ("decoded",),
    "warm": ("turn", "warm_decoded"),
    "reopen": ("reopen_decoded",),
}
_MAY_HAVE = {"verify": ("rollback",), "warm": ("turn_steps",)}
Ids = tuple[int, ...]


@dataclass(frozen=True)
class Walk:
    """A walk says how far a run without a plan goes. The model's greedy choices supply the tokens."""

    drafts: int = 4
    accepted: int = 2
    decode: int = 4
    turn: str | Ids | None = None
    until: str = STAGES[-1]

    def __post_init__(self) -> None:
        if self.until not in STAGES:
            raise CacheOracleError(f"{self.until!r} is not a stage. Use one of: {', '.join(STAGES)}.")
        if not 0 <= self.accepted <= self.drafts or min(self.drafts, self.decode) < 1:
            raise CacheOracleError(
                f"A run cannot accept {self.accepted} of {self.drafts} drafts and decode {self.decode} tokens. "
                "It needs at least one draft and one decoded token, and accepts from none to all of the drafts."
            )


@dataclass(frozen=True)
class Plan:
    """A plan holds every token that is fed to the model. The fields of stages that were not reached are None."""

    tokens: Ids
    prefill_steps: Ids  # the lengths of the forwards that the prompt is cut into
    drafts: Ids | None = None
    accepted: int | None = None
    rollback: str | None = None
    decoded: Ids | None = None
    turn: Ids | None = None
    turn_steps: Ids | None = None
    warm_decoded: Ids | None = None
    reopen_decoded: Ids | None = None

    @property
    def stages(self) -> list[str]:
        return [stage for stage in STAGES if getattr(self, _NEEDS[stage][0]) is not None]

    def until(self, last: str) -> "Plan":
        if last not in self.stages:
            raise CacheOracleError(f"The plan ends at {self.stages[-1]}, before {last}. Give one that goes further.")
        later = [key for stage in STAGES[STAGES.index(last) + 1 :] for key in _NEEDS[stage] + _MAY_HAVE.get(stage, ())]
        return Plan(**{key: value for key, value in vars(self).items() if key not in later})

    def to_json(self) -> dict[str, Any]:
        given = {key: list(value) if isinstance(value, tuple) else value for key, value in vars(self).items()}
        return {"format": FORMAT, "version": VERSION} | {key: given[key] for key in given if given[key] is not None}


def steps_of(length: int, step: int | str | None) -> Ids:
    """Return the length of each forward. `mlx_lm.generate` feeds the last token alone."""
    if step == GENERATE:
        return (*steps_of(length - 1, GENERATE_STEP), 1)
    step = int(step or length)
    return tuple(min(step, length - start) for start in range(0, length, step))


def read_plan(path: Path) -> Plan:
    """Read a plan.json, given as the file or as the folder of its dump."""
    path = path / "plan.json" if path.is_dir() else path
    return plan_from(read_json(path), path)


def plan_from(document: Any, path: Path) -> Plan:
    if not isinstance(document, dict) or document.get("format", FORMAT) != FORMAT:
        raise CacheOracleError(f"{path} is not a plan. Give the plan.json of a dump that `cacheoracle run` wrote.")
    table = Table(document, path)
    table.version(VERSION, default=1)
    table.allow(("format", "version", *(each.name for each in fields(Plan))))
    _check_stages(document, path)
    values: dict[str, Any] = {
        key: value if key in ("accepted", "rollback") else checked_tokens(value, f"{path}: {key}")
        for key, value in document.items()
        if key not in ("format", "version")
    }
    for key, whole in (("prefill_steps", "tokens"), ("turn_steps", "turn")):
        length = len(values.get(whole, ()))
        steps = values.setdefault(key, (length,) if length else None)
        if steps and (sum(steps) != length or 0 in steps):
            raise CacheOracleError(
                f"{path}: {key} adds up to {sum(steps):,}, and {whole} has {length:,} ids. "
                "Give steps of at least one token that cover them all."
            )
    if "drafts" in table:
        table.need("accepted", schema.integer(0, len(values["drafts"])))
    table.get("rollback", Rule("trim or replay, and drafts", lambda value: value in ROLLBACKS and "drafts" in table))
    return Plan(**values)


def _check_stages(document: dict[str, Any], path: Path) -> None:
    reached = max((at for at, stage in enumerate(STAGES) if document.keys() & _NEEDS[stage]), default=0)
    for stage in STAGES[: reached + 1]:
        for key in _NEEDS[stage]:
            if key not in document:
                raise CacheOracleError(f"{path} goes as far as {STAGES[reached]} but lacks {key}, for {stage}. Add it.")
