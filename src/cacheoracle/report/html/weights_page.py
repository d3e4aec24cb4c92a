"""The page of a conversion's audit."""

from pathlib import Path

from cacheoracle.files import write_text
from cacheoracle.report import weights as words
from cacheoracle.report.html.page import fill
from cacheoracle.weights.result import WeightAudit

MOST_ROWS = 1000


def write_weights_html(audit: WeightAudit, path: Path) -> None:
    tensors = sorted(audit.tensors, key=lambda each: (each.fits, -(each.error or 0)))
    page = fill(
        "weights.html",
        verdict=audit.verdict,
        native=str(audit.converted.path),
        oracle=str(audit.original.path),
        headline=words.headline(audit),
        causes=[(cause, words.cause_rows(audit, cause)) for cause in audit.causes] if audit.faults else [],
        faults=audit.faults[:MOST_ROWS],
        closing=words.closing(audit),
        columns=words.FORMAT_COLUMNS,
        formats=words.format_rows(audit),
        tensors=tensors[:MOST_ROWS],
        more_tensors=max(len(tensors) - MOST_ROWS, 0),
        settings=audit.settings,
        warnings=audit.warnings,
        notes=audit.notes,
    )
    write_text(path, page)
