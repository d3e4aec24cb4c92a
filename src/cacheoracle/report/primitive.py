"""An operation's audit, for a terminal and as JSON."""

import math
from dataclasses import asdict
from typing import Any

import click

from cacheoracle.experiments.primitive.findings import Audit, ContractCheck, ContractFinding
from cacheoracle.report.terminal import verdict_word
from cacheoracle.text import counted, safe, table, wrapped

_PROMISES = {
    "output": "results are the true ones, to rounding",
    "range": "no representable result overflows or is lost",
    "derivative": "gradients are the slopes of the forward",
    "inputs": "the inputs stay unchanged",
    "repeat": "the same inputs give the same bits",
    "quantization": "a round trip stays within one step",
}


def audit_document(audit: Audit) -> dict[str, Any]:
    def finding(each: ContractFinding) -> dict[str, Any]:
        entry = {key: value for key, value in asdict(each).items() if key != "note"}
        if each.example:
            del entry["example"]["size"]
        return entry | {"contract": next(check.contract for check in audit.checks if each in check.findings)}

    return {
        "verdict": "different" if audit.failures else "identical",
        "passed": not audit.failures,
        "operation": audit.call,
        "dtype": audit.cases[0].dtype.name,
        "elementwise": audit.cases[0].elementwise,
        "cases": [{"name": case.name, "shapes": [list(each.shape) for each in case.inputs]} for case in audit.cases],
        "contracts": [
            {"name": check.contract, "status": check.status, "checked": check.checked, "reason": check.skipped or None}
            for check in audit.checks
        ],
        "findings": [finding(each) for each in audit.failures],
        "notes": [finding(each) for each in audit.notes],
    }


def render_audit(audit: Audit) -> str:
    first = audit.cases[0]
    if first.elementwise:
        scope = counted(sum(case.inputs[0].size for case in audit.cases), f"{first.dtype} input")
    else:
        shapes = ", ".join(str(list(each.shape)) for each in first.inputs)
        scope = f"{counted(len(audit.cases), 'case')} of {first.dtype} {shapes}"
    subject = f"{audit.dump.label} as {audit.call}" if audit.native else audit.call
    outcome = counted(len(audit.failures), "finding") if audit.failures else "no finding"
    if unchecked := sum(check.status == "not checked" for check in audit.checks):
        scope += f"; {counted(unchecked, 'contract')} not checked"
    blocks = [
        f"{verdict_word('failed' if audit.failures else 'passed')}  {safe(f'{outcome} in {subject}, over {scope}')}"
    ]
    blocks.append(table((check.contract, check.status, _scope(check)) for check in audit.checks))
    blocks += map(_finding, audit.failures)
    blocks.append("\n".join(map(_note, audit.notes)))
    return "\n\n".join(filter(None, blocks))


def _scope(check: ContractCheck) -> str:
    facts = ", ".join([counted(check.checked, "element"), *check.remarks])
    return check.skipped if check.status == "not checked" else f"{_PROMISES[check.contract]} ({facts})"


def _extent(finding: ContractFinding) -> str:
    extent = f"{counted(finding.count, 'element')} of {finding.subject}"
    if finding.span is None or not all(map(math.isfinite, finding.span)):
        return extent
    low, high = finding.span
    return f"{extent}, where |input.0| is {low:.4g}" + (f" to {high:.4g}" if high > low else "")


def _finding(finding: ContractFinding) -> str:
    lines = [f"{click.style(finding.id, bold=True)}  {safe(_extent(finding))}", wrapped(finding.summary, "  ")]
    if example := finding.example:
        rows = [(each.tensor, each.bits, each.value) for each in example.readings]
        if example.expected is not None and not math.isnan(example.expected):
            rows.append(("should be", "", f"{example.expected:+.7g}"))
        place = f"{example.case or ''} {list(example.readings[-1].index)}".strip()
        lines += [
            f"  {'Smallest example' if finding.span else 'For example'}, at {safe(place)}:",
            table(rows, indent="    "),
        ]
    return "\n".join(lines)


def _note(finding: ContractFinding) -> str:
    return wrapped(f"{_extent(finding)}. {finding.summary}", "Note: ")
