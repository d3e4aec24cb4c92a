"""The reports that `diff` and `check` write."""

from pathlib import Path

from cacheoracle.cli.output import show
from cacheoracle.judge.result import Result
from cacheoracle.report.forms import as_document, as_markdown, as_text


def write_reports(result: Result, html: Path | None, coordinates: Path | None, markdown: bool, as_json: bool) -> None:
    if coordinates:
        from cacheoracle.report.coordinates import write_coordinates

        write_coordinates(result, coordinates)
    if html:
        from cacheoracle.report.html import write_html

        write_html(result, html)
    if markdown:
        block = as_markdown(result)
        show(as_json, lambda: as_document(result) | {"markdown": block}, lambda: block)
    else:
        show(as_json, lambda: as_document(result), lambda: as_text(result))
