"""A result on one screen: the verdict, the place, the reason and the next step."""

import click

from cacheoracle.compare.comparison import Comparison
from cacheoracle.judge.result import Result
from cacheoracle.report import sentences
from cacheoracle.report.probes import boundary_lines
from cacheoracle.report.text import counted, safe, table, wrapped
from cacheoracle.tensors.bits import describe

SCREEN_LINES = 32
LEAST_MAP_ROWS, MOST_MAP_ROWS = 2, 8
SHOWN_ELEMENTS = 3
SHOWN_NOTES = 4
EXPLAINED_CAUSES = 3
_COLOURS = {"identical": "green", "within-tolerance": "green", "passed": "green", "measurement": "yellow"}


def verdict_word(verdict: str) -> str:
    """In capitals and in colour. `click.echo` drops the colour where there is no terminal."""
    return click.style(verdict.upper(), fg=_COLOURS.get(verdict, "red"), bold=True)


def render(result: Result) -> str:
    above = [f"{verdict_word(result.verdict)}  {safe(sentences.headline(result))}"]
    above.append("\n".join(map(wrapped, [*sentences.context_faults(result), *boundary_lines(result)])))
    if result.first:
        # Where noise comes before the cause, more of its elements would only distract.
        above.append(render_place(result.first, SHOWN_ELEMENTS if sentences.origin(result) is result.first else 1))
    below = [_causes(result), "\n".join(map(wrapped, sentences.next_steps(result)))]
    below.append(remarks(sentences.warnings(result), result.notes))
    used = sum(block.count("\n") + 2 for block in above + below if block)
    return "\n\n".join(filter(None, [*above, _map(result, used), *below]))


def _causes(result: Result) -> str:
    lines = []
    for number, cause in enumerate(sentences.shown_causes(result)):
        title = wrapped(sentences.cause_title(cause), "Cause: ").removeprefix("Cause:")
        lines.append(click.style("Cause:", bold=True) + title)
        if number < EXPLAINED_CAUSES:
            lines.append(wrapped(sentences.cause_text(cause), "  "))
    lines += (wrapped(note, "  ") for note in sentences.consequences(result)[:SHOWN_NOTES])
    return "\n".join(filter(None, lines))


def _map(result: Result, lines_used: int) -> str:
    """The map takes the lines that the words leave. It is left out where the table lists every difference."""
    if len(result.unequal) <= 1 and result.differing <= SHOWN_ELEMENTS:
        return ""
    from cacheoracle.report.textmap import FRAME_LINES, render_map

    rows = min(SCREEN_LINES - lines_used - FRAME_LINES, MOST_MAP_ROWS)
    return render_map(result, rows) if rows >= LEAST_MAP_ROWS else ""


def remarks(warnings: list[str], notes: list[str]) -> str:
    if len(notes) > SHOWN_NOTES:
        notes = [*notes[: SHOWN_NOTES - 1], f"--json has {len(notes) - SHOWN_NOTES + 1:,} more notes."]
    return "\n".join([*(wrapped(each, "Warning: ") for each in warnings), *(wrapped(each, "Note: ") for each in notes)])


def render_place(found: Comparison, shown: int = SHOWN_ELEMENTS) -> str:
    pair = found.pair
    lines = [safe("  ".join(filter(None, (pair.stage, pair.name, f"{pair.oracle.dtype} {list(pair.oracle.shape)}"))))]
    if pair.lengths:
        lines.append(f"  The native has {counted(pair.lengths[0], 'position')} and the oracle {pair.lengths[1]:,}.")
    if found.differing is None:
        lines.append(table([("native", found.raw_a), ("oracle", found.raw_b)]))
    if found.elements:
        axes, dtype = pair.oracle.axis_names, pair.dtype
        rows: list[tuple[object, ...]] = [(*axes, "", "native", "", "", "oracle", "")]
        for element in found.elements[:shown]:
            a, b = ((dtype.hex(pattern), describe(pattern, dtype)) for pattern in (element.a, element.b))
            rows.append((*element.index, "", *a, "", *b))
        lines.append(table(rows, right=range(len(axes))))
    if found.differing and found.differing > shown:
        relative = f", relative L2 error {sentences.percent(found.relative_error)}" if found.relative_error else ""
        lines.append(
            f"  {found.differing:,} of {pair.b.size:,} differ here; largest error {found.max_error:.3g}{relative}"
        )
    return "\n".join(lines)
