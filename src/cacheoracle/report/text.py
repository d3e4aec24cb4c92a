"""Plain text for a terminal."""

import textwrap
from collections.abc import Iterable, Sequence

WIDTH = 100


def safe(text: object) -> str:
    """Text from a file or a name, with escape codes and other unprintable characters spelled out."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def wrapped(text: str, first: str = "", rest: str | None = None) -> str:
    indents = {"initial_indent": first, "subsequent_indent": " " * len(first) if rest is None else rest}
    return textwrap.fill(safe(text), WIDTH, break_long_words=False, break_on_hyphens=False, **indents)  # type: ignore[arg-type]


def table(rows: Iterable[Sequence[object]], right: Iterable[int] = (), indent: str = "  ") -> str:
    """Aligned columns. `right` lists those that align right."""
    cells = [[safe(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    flush_right = set(right)
    lines = (
        "  ".join(
            cell.rjust(widths[at]) if at in flush_right else cell.ljust(widths[at]) for at, cell in enumerate(row)
        )
        for row in cells
    )
    return "\n".join((indent + line).rstrip() for line in lines)


def byte_size(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if count < 1024 or unit == "GiB":
            break
        count /= 1024
    return f"{count:,.0f} {unit}" if unit == "bytes" else f"{count:,.1f} {unit}"
