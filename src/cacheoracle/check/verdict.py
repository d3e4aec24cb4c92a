"""The verdict of `check`, from what the two dumps show and from what the search found."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from cacheoracle.causes import kinds
from cacheoracle.causes.findings import Cause, Explanation
from cacheoracle.check import thresholds, wording
from cacheoracle.check.observations import Observation
from cacheoracle.check.result import CheckResult
from cacheoracle.check.routes import Route
from cacheoracle.check.search import Search
from cacheoracle.judge.result import Result
from cacheoracle.judge.weak_pass import weak_pass_error


def as_check_result(compared: Result, **changes: Any) -> CheckResult:
    kept = {each.name: getattr(compared, each.name) for each in fields(compared) if each.name != "used_model"}
    return CheckResult(**kept | changes)


def route_result(compared: Result, route: Route, other_steps: bool) -> CheckResult:
    first = compared.first
    cause = Cause(
        kinds.ROUTE,
        "exact",
        {"steps": list(route.steps)} if other_steps else {},
        first.pair.stage if first else None,
        first.pair.name if first else None,
        f"The engine is right, and takes another route: it {' and '.join(route.texts)}.",
        "When the reference does the same, every bit is equal. Change that step to get the reference's bits.",
        0.0,
        "--tolerance noise",
        {"route": list(route.texts)},
    )
    verdict = "within-tolerance" if compared.criteria.accept_noise else compared.verdict
    return as_check_result(compared, verdict=verdict, explanation=Explanation([cause]), searched=True)


def search_result(
    compared: Result, search: Search, config: Mapping[str, Any], trace_command: str, finished: bool = True
) -> CheckResult:
    """Mistakes that the reference was run with go before what the two dumps alone suggest."""
    causes = wording.finding_causes(search, config) if search.findings else []
    clean = search.fit.first_bad is None and search.closest is None
    named = [cause for cause in compared.causes if cause.id not in (kinds.ROUNDING_NOISE, kinds.UNKNOWN)]
    patterns = [cause for cause in named if kinds.KINDS[cause.id].family == "upstream"]
    stored = [cause for cause in named if cause not in patterns and (cause.proof != "pattern" or not clean)]
    other_fault = _has_other_fault(compared, search.setup.observations)
    if causes:
        causes += [cause for cause in stored if cause.id == kinds.METADATA]
    elif any(cause.id not in kinds.HARMLESS for cause in stored) or (clean and (stored or other_fault)):
        return as_check_result(compared, candidates=wording.candidates(search))
    if not clean and finished:
        causes.append(wording.unknown_cause(search, trace_command, patterns))
    elif not causes and finished:
        causes.append(wording.noise_cause(search))
    only_noise, criteria = [cause.id for cause in causes] == [kinds.ROUNDING_NOISE], compared.criteria
    passed = only_noise and (criteria.accept_noise or compared.passed)
    if passed and not compared.passed and causes[0].details["sensitivity"] > criteria.max_hidden:
        ways = ["dump each layer's input too", "run the engine in a finer dtype with a cache that is not quantized"]
        raise weak_pass_error(causes[0], criteria.max_hidden, ways)
    errors = wording.tensor_errors(search)
    floors = {(compared.outcomes[0].comparison.pair.stage, each.tensor): each.noise for each in errors}
    limits = {key: thresholds.BAD_TENSOR * noise for key, noise in floors.items()}
    return as_check_result(
        replace(compared, verdict="within-tolerance" if passed else "different"),
        explanation=Explanation(causes, floors, wording.limits_of(search, finished), limits),
        candidates=wording.candidates(search),
        errors=errors,
        precision=search.setup.dtype.name,
        searched=True,
    )


def _has_other_fault(compared: Result, observations: Sequence[Observation]) -> bool:
    """Return whether something differs that no rounding can explain, or that the search did not see."""
    if compared.state.differences or (compared.criteria.complete and compared.missing):
        return True
    observed = {each.name for each in observations}
    for outcome in compared.unequal:
        found, key = outcome.comparison, outcome.comparison.pair.oracle.key
        name = key.name.removesuffix(f".{key.component}") if key.component else key.name
        if name not in observed or found.differing is None or found.pair.lengths:
            return True
    return False
