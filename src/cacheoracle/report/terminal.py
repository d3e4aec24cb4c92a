"""A result on one screen: the verdict, the place, the reason and the next step."""

import click

from cacheoracle.compare.comparison import Comparison
from cacheoracle.judge.result import Result
from cacheoracle.report import sentences
from cacheoracle.report.probes import boundary_lines
from cacheoracle.tensors.bits import describe
from cacheoracle.text import WIDTH, counted, percent, safe, table, wrapped

SMALL_SCREEN_LINES, SCREEN_LINES = 24, 36
LEAST_MAP_ROWS, MOST_MAP_ROWS = 4, 8
SHOWN_ELEMENTS = 3
SHOWN_NOTES = 4
EXPLAINED_CAUSES = 3
_COLOURS = {"identical": "green", "within-tolerance": "green", "passed": "green"}
_COLOURS |= {"measurement": "yellow", "rounding": "yellow"}


def verdict_word(verdict: str) -> str:
    """Write the verdict in capitals and in colour. `click.echo` drops the colour where there is no terminal."""
    return click.style(verdict.upper(), fg=_COLOURS.get(verdict, "red"), bold=True)


def render(result: Result) -> str:
    above = [f"{verdict_word(result.verdict)}  {safe(sentences.headline(result))}"]
    above.append("\n".join(map(wrapped, [*sentences.context_faults(result), *boundary_lines(result)])))
    # A defect comes first, with what to do. Where there is none, the differing bits are the news.
    reasons = [_causes(result), "\n".join(map(_step, sentences.next_steps(result)))]
    leads = result.verdict != "measurement" and bool(sentences.defects(result))
    above += [*reasons, *render_places(result)] if leads else render_places(result)
    below = [*([] if leads else reasons), remarks(sentences.warnings(result), result.notes)]
    used = sum(block.count("\n") + 2 for block in above + below if block)
    return "\n\n".join(filter(None, [*above, _map(result, used), *below]))


def _step(text: str) -> str:
    """A command at the end gets a line of its own, so that it can be copied."""
    words, found, arguments = text.partition(": cacheoracle ")
    return f"{wrapped(f'{words}:')}\n  cacheoracle {safe(arguments)}" if found else wrapped(text)


def _causes(result: Result) -> str:
    lines = []
    for number, cause in enumerate(sentences.shown_causes(result)):
        title = safe(sentences.cause_title(cause))
        if len(f"Cause: {title}") > WIDTH:
            title = "\n  [".join(title.rsplit("  [", 1))
        lines.append(f"{click.style('Cause:', bold=True)} {title}")
        if number < EXPLAINED_CAUSES:
            lines.append(wrapped(sentences.cause_text(cause), "  "))
    lines.append(wrapped(" ".join(sentences.consequences(result)[:SHOWN_NOTES]), "  "))
    return "\n".join(filter(None, lines))


def _map(result: Result, lines_used: int) -> str:
    """The map takes the lines that the words leave. It is left out where the table lists every difference."""
    shown = result.first, sentences.origin(result)
    if result.differing <= SHOWN_ELEMENTS and all(outcome.comparison in shown for outcome in result.unequal):
        return ""
    from cacheoracle.report.textmap import FRAME_LINES, render_map

    rows = min(max(SMALL_SCREEN_LINES - lines_used - FRAME_LINES, LEAST_MAP_ROWS), MOST_MAP_ROWS)
    return render_map(result, rows) if lines_used + FRAME_LINES + rows <= SCREEN_LINES else ""


def remarks(warnings: list[str], notes: list[str]) -> str:
    if len(notes) > SHOWN_NOTES:
        notes = [*notes[: SHOWN_NOTES - 1], f"--json has {len(notes) - SHOWN_NOTES + 1:,} more notes."]
    return "\n".join([*(wrapped(each, "Warning: ") for each in warnings), *(wrapped(each, "Note: ") for each in notes)])


def render_places(result: Result) -> list[str]:
    """Show where the cause arises. An earlier difference that is harmless follows, unless it is only noise."""
    first, origin = result.first, sentences.origin(result)
    if first is None or origin is None:
        return []
    named = any(sentences.comparison_of(result, cause) is first for cause in result.causes)
    # The elements that are listed come first by position, so they may be noise in a tensor that goes wrong later.
    onset = next((cause.params.get("position", 0) for cause in sentences.defects(result)), 0)
    axis = origin.pair.position_axis
    early = (
        axis is not None and origin.elements and origin.pair.oracle.positions.of(origin.elements[0].index[axis]) < onset
    )
    place = render_place(origin, 0 if early else SHOWN_ELEMENTS)
    return [place, render_place(first, 1)] if named and first is not origin else [place]


def render_place(found: Comparison, shown: int = SHOWN_ELEMENTS) -> str:
    pair = found.pair
    other = f" (native {pair.native.dtype})" if pair.native.dtype != pair.oracle.dtype else ""
    form = f"{pair.oracle.dtype} {list(pair.oracle.shape)}{other}"
    lines = [safe("  ".join(filter(None, (pair.stage, pair.name, form))))]
    if pair.lengths:
        lines.append(f"  The native has {counted(pair.lengths[0], 'position')} and the oracle {pair.lengths[1]:,}.")
    if found.differing is None:
        lines.append(table([("native", found.raw_a), ("oracle", found.raw_b)]))
    if found.elements and shown:
        axes, dtype = pair.oracle.axis_names, pair.dtype
        rows: list[tuple[object, ...]] = [(*axes, "", "native", "", "", "oracle", "")]
        for element in found.elements[:shown]:
            a, b = ((dtype.hex(pattern), describe(pattern, dtype)) for pattern in (element.a, element.b))
            rows.append((*element.index, "", *a, "", *b))
        lines.append(table(rows, right=range(len(axes))))
    if found.differing and found.differing > shown:
        lines.append(f"  {found.differing:,} of {pair.b.size:,} differ here{_sizes(found)}")
    return "\n".join(lines)


def _sizes(found: Comparison) -> str:
    """The errors are those of the finite elements, so they are not given as if they were of all."""
    facts = [f"{found.non_finite:,} not finite"] if found.non_finite else []
    if found.max_error:
        facts.append(f"largest {'finite ' if found.non_finite else ''}error {found.max_error:.3g}")
    if found.relative_error and not found.non_finite:
        facts.append(f"relative L2 error {percent(found.relative_error)}")
    return "; " + ", ".join(facts) if facts else ""
