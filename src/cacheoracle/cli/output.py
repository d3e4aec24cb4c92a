"""How every command ends: one JSON object, or text for a reader."""

from collections.abc import Callable
from typing import Any

import click

from cacheoracle.report.document import SCHEMA, to_json

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead of text.")


def show(as_json: bool, document: Callable[[], dict[str, Any]], text: Callable[[], str]) -> None:
    click.echo(to_json({"schema": SCHEMA} | document()) if as_json else text())
