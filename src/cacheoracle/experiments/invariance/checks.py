"""From two runs to a check, through the one comparison."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from cacheoracle.causes import kinds
from cacheoracle.errors import CacheOracleError
from cacheoracle.experiments.invariance.results import Check, Experiment
from cacheoracle.experiments.invariance.rows import in_common_windows
from cacheoracle.judge.result import Criteria, Result
from cacheoracle.judge.verdict import judge
from cacheoracle.tensors.dump import Dump
from cacheoracle.tensors.health import Health, health_of
from cacheoracle.text import counted


@dataclass(frozen=True)
class Checker:
    experiment: Experiment
    criteria: Criteria

    @property
    def facts(self) -> dict[str, Any]:
        return self.experiment.facts

    def note(self, text: str) -> None:
        self.experiment.notes.append(text)

    def add(self, check: Check) -> Check:
        self.experiment.checks.append(check)
        return check

    def judge(self, changed: Dump, baseline: Dump) -> Result:
        """Both runs must hold the same tensors: one that is missing is a difference."""
        result = judge(*in_common_windows(changed, baseline), replace(self.criteria, complete=True))
        # A later stage goes on with the same cache, so what differs there is downstream of the first.
        earliest = [cause for cause in result.causes if cause.stage == result.causes[0].stage]
        return replace(result, explanation=replace(result.explanation, causes=earliest))

    def compare(self, name: str, changed: Dump, baseline: Dump, sides: tuple[str, str]) -> Check:
        return self.record(name, self.judge(changed, baseline), sides)

    def record(self, name: str, result: Result, sides: tuple[str, str]) -> Check:
        nans = [each for each in result.concerns if each.kind == "nan" and each.side == "both"]
        if result.passed and nans and not self.experiment.failures:
            raise CacheOracleError(
                f"Both runs have NaNs in {nans[0].tensor}, and NaNs agree whatever went into them. "
                "Find their source with `cacheoracle trace`, or try a wider --dtype."
            )
        kept = None if result.verdict == "identical" else result
        # The report calls this no bug, so it must be noise that --tolerance noise would accept.
        harmless = is_rounding(result, self.criteria.max_hidden)
        return self.add(Check(name, result.passed, "", sides, result.compared, kept, harmless))


def is_rounding(result: Result, max_hidden: float = 1) -> bool:
    """Return whether the result is no pass, and rounding noise is its sole cause."""
    if result.passed or {cause.id for cause in result.causes} != {kinds.ROUNDING_NOISE}:
        return False
    criteria = Criteria(complete=True, accept_noise=True, max_hidden=max_hidden)
    try:
        return judge(result.native, result.oracle, criteria).passed
    except CacheOracleError:
        return False


def finite(dumps: Mapping[str, Dump]) -> Check:
    name = "the outputs are finite"
    for label, dump in dumps.items():
        for tensor in dump.ordered():
            health = tensor.health
            if tensor.source is not None:
                health = sum((health_of(chunk, tensor.dtype) for chunk in tensor.source.chunks()), Health())
            if health is None:
                return Check(name, None, f"{label} has only the hash of {tensor.name}.")
            if health.nans or health.infinities:
                found = f"{counted(health.nans, 'NaN')} and {counted(health.infinities, 'infinity', 'infinities')}"
                return Check(name, False, f"{tensor.name} of {label} has {found}.")
    return Check(name, True)
