"""The audit of a conversion as text and as JSON. The fault comes first; without one, the error of each format."""

import re
import statistics
from dataclasses import asdict
from typing import Any

import click

from cacheoracle.causes import kinds
from cacheoracle.causes.findings import Cause
from cacheoracle.errors import CacheOracleError
from cacheoracle.report.document import SCHEMA, to_json
from cacheoracle.report.terminal import remarks, verdict_word
from cacheoracle.text import clipped, counted, percent, some, table, wrapped
from cacheoracle.weights.result import AuditedWeight, WeightAudit

FORMAT_COLUMNS = ("format", "tensors", "weights", "median error", "worst", "its limit", "worst tensor")
SHOWN_CAUSES = 3
SHOWN_FORMATS = 8
SHOWN_WARNINGS = 3
_LABEL_WIDTH = 16


def audit_document(audit: WeightAudit) -> dict[str, Any]:
    faulty = (each for each in audit.tensors if not each.fits)
    first = next(faulty, None) or next((each for each in audit.tensors if each.differing), None)
    place = asdict(first.first) if first and first.first else dict.fromkeys(("index", "a", "b"))
    return {
        "schema": SCHEMA,
        "verdict": audit.verdict,
        "compared": audit.compared,
        "differing": audit.differing,
        "first": {"stage": None, "tensor": first.pair.name, **place} if first else None,
        "causes": [asdict(cause) for cause in audit.causes],
        "faults": [asdict(fault) for fault in audit.faults],
        "tensors": [_tensor(each) for each in audit.tensors],
        "settings": audit.settings,
        "tolerance": {"noise": True} if audit.accepts_noise else None,
        "warnings": audit.warnings,
        "notes": audit.notes,
        "native": {"path": str(audit.converted.path), "kind": audit.converted.kind},
        "oracle": {"path": str(audit.original.path), "kind": audit.original.kind},
    }


def _tensor(each: AuditedWeight) -> dict[str, Any]:
    converted = each.pair.converted
    return {
        "stage": None,
        "tensor": each.pair.name,
        "original": [source.name for source in each.pair.sources],
        "format": each.format,
        "shape": {"a": converted and converted.shape, "b": each.shape},
        "differing": each.differing,
        "raw": dict(zip("ab", each.hashes or (None, None), strict=True)),
        "relative_error": each.error,
        "limit": each.limit,
        "fits": each.fits,
    }


def headline(audit: WeightAudit) -> str:
    if audit.faults:
        return audit.causes[0].summary
    scope = f"{counted(audit.compared, 'tensor')} and {counted(len(audit.settings), 'setting')}"
    if not audit.differing:
        return f"Every value is the original's, in {scope} compared."
    return f"Each tensor is as close to the original as its format allows. {scope} were compared."


def cause_rows(audit: WeightAudit, cause: Cause) -> list[tuple[str, str]]:
    """Return the labelled sentences about a fault. The first is its proof, under its id."""
    first, *others = sorted(
        (each for each in audit.faults if each.cause == cause.id), key=lambda f: f.proof == "pattern"
    )
    if first.residual is not None:
        without = "" if first.error is None else f"; without, {percent(first.error)}"
        within = f"within {percent(first.residual)} of" if first.residual else "equal to"
        proof = f"With this fault the original is {within} the converted tensor{without}."
    elif cause.proof == "pattern":
        proof = "No replay accounts for it."
    else:
        proof = "The files show it."
    rows = [(cause.id, f"[{cause.proof}]  {proof}")]
    if cause.id == kinds.CONFIG_KEY:
        rows += [("Also", f"{each.subject} {each.text}.") for each in others[:1]]
        others = others[1:]
    if others := [each for each in others if each.subject not in cause.summary]:
        rows.append(("Also", some([clipped(each.subject, 60) for each in others])))
    return [*rows, ("Next", cause.advice)]


def format_rows(audit: WeightAudit) -> list[tuple[str, ...]]:
    """Return a row of FORMAT_COLUMNS for each format, over the tensors that fit. The coarsest comes first."""
    groups: dict[str, list[AuditedWeight]] = {}
    for each in sorted(audit.tensors, key=lambda each: -(each.error or 0)):
        if each.fits:
            groups.setdefault(str(each.format), []).append(each)
    return [
        (
            name,
            f"{len(members):,}",
            f"{sum(each.pair.converted.size for each in members if each.pair.converted):,}",
            percent(statistics.median(each.error or 0 for each in members)),
            percent(members[0].error or 0),
            percent(members[0].limit or 0) if members[0].differing else "",
            clipped(members[0].pair.name, 36) if members[0].differing else "",
        )
        for name, members in groups.items()
    ]


def closing(audit: WeightAudit) -> str:
    if audit.faults:
        fitting = sum(each.fits for each in audit.tensors)
        return f"{fitting:,} of {counted(len(audit.tensors), 'tensor')} are as close as their formats allow."
    if not audit.passed:
        return "No fault was found. Pass --tolerance noise to accept the rounding."
    hidden = "A change that leaves a tensor within its limit cannot be seen. " if audit.differing else ""
    return f"{hidden}If the model still misbehaves, test the engine with `cacheoracle check`."


def render_audit(audit: WeightAudit) -> str:
    lead = wrapped(headline(audit), " " * (len(audit.verdict) + 2), "  ")
    blocks = [f"{verdict_word(audit.verdict)}  {lead.lstrip()}"]
    for at, cause in enumerate(audit.causes[:SHOWN_CAUSES] if audit.faults else []):
        rows = [_row(*row) for row in cause_rows(audit, cause)[: 1 if at else None]]
        blocks.append("\n".join([wrapped(cause.summary, "Also: ", "  "), *rows] if at else rows))
    if more := [cause.id for cause in audit.causes[SHOWN_CAUSES:]]:
        blocks.append(wrapped(f"--json and --html also have: {', '.join(more)}."))
    if not audit.faults:
        blocks.append(table([FORMAT_COLUMNS, *format_rows(audit)[:SHOWN_FORMATS]], right=range(1, 6)))
    warnings = audit.warnings[:SHOWN_WARNINGS]
    if hidden := len(audit.warnings) - len(warnings):
        warnings.append(f"--json has {counted(hidden, 'more warning')}.")
    return "\n\n".join(filter(None, [*blocks, wrapped(closing(audit)), remarks(warnings, audit.notes)]))


def audit_markdown(audit: WeightAudit) -> str:
    text = click.unstyle(render_audit(audit))
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}text\n{text}\n{fence}"


def audit_as(audit: WeightAudit, form: str) -> str:
    if form == "text":
        return click.unstyle(render_audit(audit))
    if form == "json":
        return to_json(audit_document(audit))
    if form == "markdown":
        return audit_markdown(audit)
    raise CacheOracleError(f"{form!r} is no form of report. Use 'text', 'json' or 'markdown'.")


def _row(label: str, text: str) -> str:
    line = wrapped(text, f"  {label:<{_LABEL_WIDTH}}  ", " " * (_LABEL_WIDTH + 4))
    return line.replace(label, click.style(label, bold=True), 1)
