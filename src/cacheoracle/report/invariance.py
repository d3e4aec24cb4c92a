"""The invariance experiments for a reader, and as JSON."""

from dataclasses import replace
from typing import Any

from cacheoracle.causes import kinds
from cacheoracle.compare.comparison import Comparison
from cacheoracle.experiments.invariance.results import Check, Experiment, Factor, Invariance
from cacheoracle.judge.result import Result
from cacheoracle.pin import devices
from cacheoracle.pin.settings import BUILT_IN
from cacheoracle.report import sentences
from cacheoracle.report.document import SCHEMA, result_document, tolerance_document
from cacheoracle.report.terminal import remarks, render_place, verdict_word
from cacheoracle.text import counted, safe, some, table, wrapped

_STATUS = {"passed": "passed", "failed": "FAILED", "incomplete": "NOT RUN", "not-applicable": "n/a"}
_HEADLINES = {0: "passed", 1: "failed", 2: "incomplete"}
_MOVES = {True: "MOVES", False: "same", None: "unknown"}
_FACTORS = {
    "row-count": "the row count",
    "slot": "the slot",
    "neighbours": "the neighbours' content",
    "padding-length": "the padding length",
    "pad-token": "the pad token",
}


def render_invariance(result: Invariance) -> str:
    asked = tolerance_document(result.criteria)
    bounds = ", ".join("noise" if key == "noise" else f"{key} {bound:g}" for key, bound in asked.items())
    headline = f"{result.summary} (tolerance: {bounds})" if bounds else result.summary
    blocks = [
        f"{verdict_word('rounding' if result.rounding_only else _HEADLINES[result.exit_status])}  {safe(headline)}",
        table([(each.name, _word(each), summary_of(each)) for each in result.experiments]),
    ]
    if any(each.rounding_only for each in result.experiments):
        blocks.append("Rounding is not a bug. To accept it, pass --tolerance noise.")
    if result.provenance:
        blocks.append(wrapped(_origin(result.provenance)))
    # Several failures often have one cause, and the report should fit a screen.
    failed = sorted((each for each in result.experiments if each.failures), key=lambda each: each.rounding_only)
    blocks += map(_failure, failed[:1])
    if failed[1:]:
        blocks.append(f"For the details of one, run it alone: `cacheoracle invariance {failed[1].name}`.")
    blocks += [wrapped(f"{each.name}: {each.reason}", rest="  ") for each in result.experiments if each.reason]
    unjudged = [
        f"{each.name} did not judge whether {check.name}. {check.detail}"
        for each in result.experiments
        for check in each.checks
        if check.passed is None
    ]
    notes = [*result.notes, *(f"{each.name}: {note}" for each in result.experiments for note in each.notes)]
    blocks.append(remarks(list(dict.fromkeys(unjudged)), notes))
    return "\n\n".join(filter(None, blocks))


def _word(experiment: Experiment) -> str:
    return "rounding" if experiment.rounding_only else _STATUS[experiment.status]


def summary_of(experiment: Experiment) -> str:
    """Return the answer in one line."""
    check = experiment.decisive
    if not experiment.failures and not experiment.passed:
        return "could not be completed" if experiment.applicable else "does not apply to this runtime"
    if check is None:
        comparisons = [each.compared for each in experiment.checks if each.compared]
        return f"every bit is equal in {counted(len(comparisons), 'comparison')} ({sum(comparisons):,} tensors)"
    if check.result is None:
        return f"it is not true that {check.name}"
    if check.passed:
        results = [each.result for each in experiment.checks if each.result is not None]
        largest = max(outcome.comparison.max_error for each in results for outcome in each.outcomes)
        return f"within tolerance; bits differ from {_place(check.result)}, by at most {largest:.3g}"
    blamed = " and ".join(_FACTORS[name] for name in experiment.blamed)
    known = [cause.id for cause in check.result.causes if cause.id != kinds.UNKNOWN]
    reason = f"moved by {blamed}" if blamed else ", ".join(known)
    return "; ".join(filter(None, (f"differs first in {_place(check.result)}", reason)))


def _place(result: Result) -> str:
    if (first := result.first) is None:
        differences = result.state.differences
        return differences[0].name if differences else result.missing[0].name if result.missing else "the tokens"
    position = _position(first)
    return first.pair.name + ("" if position is None else f" at position {position}")


def _position(found: Comparison) -> int | None:
    """Return the position in the sequence. It is not the row in a ring, or in outputs that hold the last rows."""
    pair = found.pair
    if pair.position_axis is not None and found.elements:
        return pair.oracle.positions.of(found.elements[0].index[pair.position_axis])
    return pair.oracle.positions.of(min(pair.lengths)) if pair.lengths else None


def _origin(facts: dict[str, Any]) -> str:
    model = facts["model"]
    if model == BUILT_IN:  # a runtime of the user's own may bring its model with it
        model = "the built-in model" if facts["runtime"] == "mlx-lm" else "the runtime's default model"
    dtype = f" in {facts['dtype']}" if "dtype" in facts else ""
    return f"Ran {model}{dtype}, with {facts['runtime']} on {devices.TITLES[facts['device']]}."


def _failure(experiment: Experiment) -> str:
    check, *others = experiment.failures
    lines = [f"{experiment.name}: {experiment.question}", wrapped(f"Failed: {check.name}. {check.detail}", "  ")]
    if check.result is not None:
        lines += _difference(check, check.result)
    if others:
        more = f"; and {len(others) - 3} more" if others[3:] else ""
        lines.append(wrapped(f"Also failed: {'; '.join(each.name for each in others[:3])}{more}.", "  "))
    if experiment.factors:
        lines += ["", f"  One factor at a time, for {experiment.facts['isolated']}:"]
        lines.append(table(map(_factor_row, experiment.factors), indent="    "))
    return "\n".join(lines)


def _difference(check: Check, result: Result) -> list[str]:
    native, oracle = check.sides or ("", "")
    lines = [wrapped(f"Native: {native}. Oracle: {oracle}.", "  ")]
    if result.differing:
        count = f"{counted(result.differing, 'element')} in {len(result.unequal):,} of {result.compared:,} tensors"
        largest = max(outcome.comparison.max_error for outcome in result.outcomes)
        lines.append(f"  Unequal: {count}; largest error {largest:.3g}.")
    lines += [wrapped(fault, "  ") for fault in sentences.context_faults(replace(result, missing=[]))]
    if result.missing:
        lines.append(wrapped(f"The native lacks {some([tensor.label for tensor in result.missing])}.", "  "))
    if result.first:
        lines += ["", *(f"  {line}" for line in render_place(result.first).splitlines()), ""]
    for cause in result.causes:
        lines.append(wrapped(f"Cause: {sentences.cause_title(cause)}", "  ", "    "))
        if text := f"{cause.summary} {cause.advice}".strip():
            lines.append(wrapped(text, "    "))
    return lines


def _factor_row(factor: Factor) -> tuple[str, ...]:
    place = f"; first in {_place(factor.result)}" if factor.moves and factor.result is not None else ""
    return factor.name, _MOVES[factor.moves], factor.change + place


def invariance_document(result: Invariance) -> dict[str, Any]:
    return {
        "schema": SCHEMA,
        "verdict": result.verdict,
        "completed": result.completed,
        "passed": result.passed,
        "rounding_only": result.rounding_only,
        "summary": result.summary,
        "tolerance": tolerance_document(result.criteria) or None,
        "experiments": [_experiment(each) for each in result.experiments],
        "provenance": result.provenance,
        "notes": result.notes,
    }


def _experiment(experiment: Experiment) -> dict[str, Any]:
    decisive = _findings(experiment.decisive.result if experiment.decisive else None)
    return {
        "name": experiment.name,
        "question": experiment.question,
        "status": experiment.status,
        "applicable": experiment.applicable,
        "completed": experiment.completed,
        "passed": experiment.passed,
        "rounding_only": experiment.rounding_only,
        "bitwise": experiment.bitwise,
        "summary": summary_of(experiment),
        "reason": experiment.reason or None,
        "first": decisive["first"],
        "causes": decisive["causes"],
        "blamed": experiment.blamed,
        "factors": [
            {"name": each.name, "change": each.change, "moves": each.moves, **_findings(each.result)}
            for each in experiment.factors
        ],
        "checks": [_check(check) for check in experiment.checks],
        "facts": experiment.facts,
        "notes": experiment.notes,
    }


def _check(check: Check) -> dict[str, Any]:
    entry: dict[str, Any] = {"name": check.name, "passed": check.passed, "detail": check.detail or None}
    if check.sides:
        entry |= {"a": check.sides[0], "b": check.sides[1], "compared": check.compared, **_findings(check.result)}
    return entry


def _findings(result: Result | None) -> dict[str, Any]:
    """Return the fields of `diff --json` that say what differs. No result stands for equal bits."""
    if result is None:
        return {"differing": 0, "first": None, "causes": []}
    document = result_document(result)
    findings = {key: document[key] for key in ("verdict", "differing", "first", "causes", "state", "missing")}
    if result.first:
        findings["first"] |= {"layer": result.first.pair.oracle.layer, "position": _position(result.first)}
    return findings | {"tensors": [each for each in document["tensors"] if each["verdict"] != "identical"]}
