"""A result of `diff` or of `check` in each form. Only the form that is asked for is imported."""

from typing import Any

from cacheoracle.check.result import CheckResult
from cacheoracle.judge.result import Result


def as_text(result: Result) -> str:
    from cacheoracle.report import check, terminal

    return check.render_check(result) if isinstance(result, CheckResult) else terminal.render(result)


def as_document(result: Result) -> dict[str, Any]:
    from cacheoracle.report import check, document

    return check.check_document(result) if isinstance(result, CheckResult) else document.result_document(result)


def as_markdown(result: Result) -> str:
    from cacheoracle.report import markdown

    if isinstance(result, CheckResult) and result.searched:
        return markdown.render_check_markdown(result)
    return markdown.render_markdown(result)
