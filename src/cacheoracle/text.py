"""Counts, lists, numbers and tables as text for a reader."""

import math
import textwrap
from collections.abc import Iterable, Sequence

WIDTH = 100


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def some(items: Sequence[object], most: int = 3) -> str:
    """List the first few items, and count the rest."""
    shown = ", ".join(str(item) for item in items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def percent(fraction: float) -> str:
    """Write a relative error. One that is too small or too large to read as a percentage keeps its exponent."""
    if not math.isfinite(fraction):
        return "an unbounded amount"
    if not 1e-4 <= fraction < 100:
        return f"{fraction:.1e}".replace("e-0", "e-").replace("e+0", "e") if fraction else "0"
    return f"{100 * fraction:.2g}%" if fraction < 0.995 else f"{100 * fraction:,.0f}%"


def clipped(text: str, most: int) -> str:
    """Shorten the text in the middle, since names differ at either end."""
    return text if len(text) <= most else f"{text[: most // 2]}…{text[len(text) - (most - 1) // 2 :]}"


def factor(value: float) -> str:
    """Write a factor with enough digits to show how far it is from 1."""
    return f"{value:.{min(3 - math.floor(math.log10(min(abs(value - 1) or 1, 1))), 17)}g}"


def ranges(noun: str, numbers: Iterable[int], most: int = 5) -> str:
    """List numbers as ranges, as in "layers 0-3, 7"."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and number == runs[-1][1] + 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    listed = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs[:most])
    plural = len(runs) > 1 or any(first != last for first, last in runs)
    return f"{noun}{'s' if plural else ''} {listed}{' and more' if len(runs) > most else ''}"


def safe(text: object) -> str:
    """Spell out escape codes and other unprintable characters, which a file or a name may hold."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def wrapped(text: str, first: str = "", rest: str | None = None) -> str:
    indents = {"initial_indent": first, "subsequent_indent": " " * len(first) if rest is None else rest}
    return textwrap.fill(safe(text), WIDTH, break_long_words=False, break_on_hyphens=False, **indents)  # type: ignore[arg-type]


def table(rows: Iterable[Sequence[object]], right: Iterable[int] = (), indent: str = "  ") -> str:
    """Lay rows out in columns. `right` lists the columns that align right."""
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


def flattened(value: object) -> str:
    """Write a value on one line. A table becomes a list of its keys and values."""
    return ", ".join(f"{k} {flattened(item)}" for k, item in value.items()) if isinstance(value, dict) else str(value)


def close_names(name: str, known: Iterable[str], most: int) -> list[str]:
    """Return the known names that a misspelt one may stand for."""
    import difflib  # imported late: only an error needs it

    return difflib.get_close_matches(name, known, most)
