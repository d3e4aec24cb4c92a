"""The result of `check` as text and as JSON. The mistake comes first, then its proof, its place and what to check."""

from dataclasses import asdict
from typing import Any

import click

from cacheoracle.causes import kinds
from cacheoracle.causes.findings import Cause
from cacheoracle.check.result import Candidate, CheckResult
from cacheoracle.report import sentences, terminal
from cacheoracle.report.document import result_document
from cacheoracle.text import counted, percent, some, wrapped

_LABEL_WIDTH = 14


def check_document(result: CheckResult) -> dict[str, Any]:
    return result_document(result) | {
        "ruled_out": [asdict(each) for each in result.ruled_out],
        "not_ruled_out": [asdict(each) for each in result.not_ruled_out],
        "precision": result.precision,
        "errors": [asdict(each) for each in result.errors],
    }


def render_check(result: CheckResult) -> str:
    if not result.searched:
        return "\n\n".join([terminal.render(result), *(wrapped(each) for each in _sides(result))])
    word, causes = terminal.verdict_word(result.verdict), result.causes
    lead = wrapped(
        causes[0].summary if causes else "No mistake had been found yet.", " " * (len(result.verdict) + 2), "  "
    )
    blocks = [f"{word}  {lead.lstrip()}"]
    for cause in causes:
        rows = [_row(*row) for row in cause_rows(result, cause)]
        blocks.append("\n".join([wrapped(cause.summary, "Also: ", "  "), *rows] if cause is not causes[0] else rows))
    blocks[-1] += "".join(f"\n{line}" for line in _coverage(result))
    blocks[-1] += "".join(f"\n{_row('Sides', each)}" for each in _sides(result))
    blocks.append(terminal.remarks(sentences.warnings(result), [*result.explanation.notes, *result.notes]))
    return "\n\n".join(filter(None, blocks))


def _sides(result: CheckResult) -> list[str]:
    """Say which library is which, unless mlx-lm is the only one that is known."""
    engine, reference = (dump.provenance.get("runtime") for dump in (result.native, result.oracle))
    if reference is None or {engine, reference} <= {None, "mlx-lm"}:
        return []
    named = f"{engine!s:.40} ({result.native.label})" if engine else result.native.label
    return [f"The engine is {named}, and the reference is {reference}."]


def _row(label: str, text: str) -> str:
    line = wrapped(text, f"  {label:<{_LABEL_WIDTH}}  ", " " * (_LABEL_WIDTH + 4))
    return line.replace(label, click.style(label, bold=True), 1)


def cause_rows(result: CheckResult, cause: Cause) -> list[tuple[str, str]]:
    """Return the labelled sentences about a cause. The first is its proof, under its id."""
    details = cause.details
    rows = [(cause.id, f"[{cause.proof}]  {_proof(result, cause)}")]
    if cause.id == kinds.UNKNOWN:
        since = (
            f"after {details['last_clean']}, which is clean" if details["last_clean"] else "before any dumped tensor"
        )
        rows.append(("Look at", f"{some(details['between'], 6)} ({since})" if details["between"] else since))
        rows += [("Hint", hint) for hint in details["hints"]]
        rows.append(("Next", cause.advice))
    elif "module" in details:
        place = f"the mistake is in {details['module']}" if details["module"] else ""
        if seen := "; ".join(filter(None, (cause.tensor, place))):
            rows.append(("First seen", seen) if cause.tensor else ("Where", details["module"]))
        rows.append(("Check", cause.advice.removeprefix("Check ")))
        if others := details["alternatives"]:
            listed = some(list(dict.fromkeys(f"it {each['mistake']} ({each['id']})" for each in others)), 2)
            rows.append(("Or", f"This fits equally: {listed}. {details['tell_apart']}"))
    elif cause.flag and not result.passed:
        rows.append(("Next", f"Pass {cause.flag} to accept this."))
    return rows


def _proof(result: CheckResult, cause: Cause) -> str:
    details = cause.details
    if "refused_without" in details:
        count = details["generated"]
        return (
            f"With this mistake the reference gives {count - details['refused_with']} of the {count} generated tokens; "
            f"without it, {count - details['refused_without']}."
        )
    if "error_without" in details:
        these = "this mistake" if sum("module" in each.details for each in result.causes) == 1 else "these mistakes"
        with_it, without, noise = (
            percent(each) for each in (cause.residual or 0, details["error_without"], details["noise"])
        )
        if details["error_without"] > 1e6:  # a NaN counts as a huge number, which is no measure
            without = "nowhere near"
        text = f"With {these} the reference comes within {with_it} of the engine (noise: {noise}); without, {without}."
        if details["error_without"] < 2.5 * details["noise"]:
            text += (
                f" The engine's error follows the mistake's effect by "
                f"{details['estimate']:.2f} +/- {details['standard_error']:.2f}, where a correct engine has 0."
            )
        return text
    if cause.id == kinds.UNKNOWN:
        return "No replay accounts for the error."
    return f"{counted(result.compared, 'tensor')} compared. {cause.advice}"


def _coverage(result: CheckResult) -> list[str]:
    if not result.ruled_out:
        return []
    other = "other " if any(each.status == "confirmed" for each in result.candidates) else ""
    lines = [_row("Ruled out", f"{counted(len(result.ruled_out), f'{other}mistake')}. --json lists them.")]
    groups: dict[str, list[Candidate]] = {}
    for each in result.not_ruled_out:
        if each.status == "too-faint" and result.outcomes:
            groups.setdefault(str(each.advice), []).append(each)
    for advice, members in groups.items():
        ids = ", ".join(dict.fromkeys(each.id for each in members))
        lines.append(
            _row(
                "Too faint",
                f"{counted(len(members), 'mistake')} in {result.precision}, of these kinds: {ids}. {advice}",
            )
        )
    return lines
