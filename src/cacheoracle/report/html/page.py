"""Filling in a template. Whatever comes from a dump is escaped, made printable and cut to a length."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from cacheoracle._version import __version__
from cacheoracle.text import clipped, counted, percent, safe

_MOST_CHARACTERS = 1200
_MOST_NAME_CHARACTERS = 100


def _printable(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.1f}".removesuffix(".0")  # a coordinate: figures go through a filter first
    if isinstance(value, str) and not isinstance(value, Markup):
        return clipped(safe(clipped(value, _MOST_CHARACTERS)), _MOST_CHARACTERS)
    return value


def fill(template: str, **context: Any) -> str:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "percent": lambda fraction: "" if fraction is None else percent(fraction),
        "figure": lambda number: "" if number is None else f"{number:.3g}",
        "count": "{:,}".format,
        "counted": counted,
        "name": lambda text: clipped(safe(text), _MOST_NAME_CHARACTERS),
    }
    return environment.get_template(template).render(version=__version__, **context)
