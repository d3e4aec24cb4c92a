"""A result on one screen: the verdict, the place, the reason and the next step."""

import click

from cacheoracle.compare.comparison import Comparison
from cacheoracle.judge.result import Result
from cacheoracle.report import sentences
from cacheoracle.report.text import counted, safe, table, wrapped
from cacheoracle.tensors.bits import describe

SHOWN_ELEMENTS = 4
SHOWN_NOTES = 5
_COLOURS = {"identical": "green", "within-tolerance": "green", "passed": "green", "measurement": "yellow"}


def verdict_word(verdict: str) -> str:
    """In capitals and in colour. `click.echo` drops the colour where there is no terminal."""
    return click.style(verdict.upper(), fg=_COLOURS.get(verdict, "red"), bold=True)


def render(result: Result) -> str:
    blocks = [f"{verdict_word(result.verdict)}  {safe(sentences.headline(result))}"]
    blocks += map(wrapped, sentences.context_faults(result))
    if result.first:
        blocks.append(render_place(result.first))
    if result.verdict != "measurement":
        for cause in result.causes:
            title = f"{click.style('Cause:', bold=True)} {safe(sentences.cause_title(cause))}"
            blocks.append(f"{title}\n{wrapped(sentences.cause_text(cause), '  ')}".rstrip())
        blocks.append("\n".join(map(wrapped, result.explanation.notes)))
    blocks += map(wrapped, sentences.next_steps(result))
    blocks.append(remarks(sentences.warnings(result), result.notes))
    return "\n\n".join(filter(None, blocks))


def remarks(warnings: list[str], notes: list[str]) -> str:
    if len(notes) > SHOWN_NOTES:
        notes = [*notes[: SHOWN_NOTES - 1], f"--json has {len(notes) - SHOWN_NOTES + 1:,} more notes."]
    return "\n".join([*(wrapped(each, "Warning: ") for each in warnings), *(wrapped(each, "Note: ") for each in notes)])


def render_place(found: Comparison) -> str:
    pair = found.pair
    lines = [safe("  ".join(filter(None, (pair.stage, pair.name, f"{pair.oracle.dtype} {list(pair.oracle.shape)}"))))]
    if pair.lengths:
        lines.append(f"  The native has {counted(pair.lengths[0], 'position')} and the oracle {pair.lengths[1]:,}.")
    if found.differing is None:
        lines.append(table([("native", found.raw_a), ("oracle", found.raw_b)]))
    if found.elements:
        axes, dtype = pair.oracle.axis_names, pair.dtype
        rows: list[tuple[object, ...]] = [(*axes, "", "native", "", "", "oracle", "")]
        for element in found.elements[:SHOWN_ELEMENTS]:
            a, b = ((dtype.hex(pattern), describe(pattern, dtype)) for pattern in (element.a, element.b))
            rows.append((*element.index, "", *a, "", *b))
        lines.append(table(rows, right=range(len(axes))))
    if found.differing and found.differing > SHOWN_ELEMENTS:
        relative = f", relative L2 error {100 * found.relative_error:.3g}%" if found.relative_error else ""
        lines.append(
            f"  {found.differing:,} of {pair.b.size:,} differ here; largest error {found.max_error:.3g}{relative}"
        )
    return "\n".join(lines)
