"""The page of one comparison. Every list on it has a limit, so it stays small for any dump."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from cacheoracle.compare.comparison import Comparison
from cacheoracle.diagnose.result import CheckResult
from cacheoracle.files import write_text
from cacheoracle.judge.result import Outcome, Result
from cacheoracle.report import sentences
from cacheoracle.report.grid import layer_grids
from cacheoracle.report.html.check_page import render_check_html
from cacheoracle.report.html.depth import depth_plot
from cacheoracle.report.html.fields import field_widths, split
from cacheoracle.report.html.heatmap import heatmaps
from cacheoracle.report.html.page import fill
from cacheoracle.report.html.sections import cross_sections
from cacheoracle.report.probes import boundary_lines

MOST_STAGES = 5
MAP_ROWS, MAP_COLUMNS = 64, 128
MOST_SPLIT_TENSORS = 4
MOST_LISTED_TENSORS = 400
MOST_REMARKS = 20


def write_html(result: Result, path: Path) -> None:
    write_text(path, render_html(result))


def render_html(result: Result) -> str:
    if isinstance(result, CheckResult) and result.searched and (result.errors or result.candidates):
        return render_check_html(result)
    source = sentences.origin(result)
    stages = dict.fromkeys(each.pair.stage for each in (source, *(o.comparison for o in result.unequal)) if each)
    return fill(
        "diff.html",
        result=result,
        headline=sentences.headline(result),
        facts=[*sentences.context_faults(result), *boundary_lines(result)],
        causes=sentences.shown_causes(result)[:MOST_REMARKS],
        sentences=sentences,
        consequences=sentences.consequences(result)[:MOST_REMARKS],
        steps=sentences.next_steps(result),
        stages=[_stage(result, stage, leading=not at) for at, stage in enumerate(list(stages)[:MOST_STAGES])],
        more_stages=max(len(stages) - MOST_STAGES, 0),
        place=_place(result.first) if result.first and result.first.elements else None,
        origin=source,
        sections=heatmaps(cross_sections(source)) if source else None,
        splits=[_splits(found) for found in _worth_splitting(result)],
        tensors=_listed(result),
        warnings=sentences.warnings(result)[:MOST_REMARKS],
        notes=result.notes[:MOST_REMARKS],
        provenance=sentences.side_by_side(result),
    )


def _place(found: Comparison) -> str:
    index, axes = found.elements[0].index, found.pair.oracle.axis_names
    if not axes or axes[0] == "axis0":
        return str(list(index)) if index else "its only element"
    return ", ".join(f"{axis} {at}" for axis, at in zip(axes, index, strict=True))


def _stage(result: Result, stage: str | None, leading: bool) -> dict[str, Any]:
    """Later stages are drawn coarser and without tooltips, to keep the page small."""
    drawn = heatmaps(layer_grids(result, stage, MAP_ROWS if leading else MAP_ROWS // 2, MAP_COLUMNS))
    if not leading:
        drawn = replace(drawn, maps=[replace(each, tips=[]) for each in drawn.maps])
    return {"name": stage, "maps": drawn, "depth": depth_plot(result, stage)}


def _worth_splitting(result: Result) -> list[Comparison]:
    """Return the origin, the first tensor that differs, and those in which further causes arise."""
    others = (sentences.comparison_of(result, cause) for cause in result.causes)
    chosen = dict.fromkeys([sentences.origin(result), result.first, *others])
    return [found for found in chosen if found and found.elements][:MOST_SPLIT_TENSORS]


def _splits(found: Comparison) -> dict[str, Any]:
    dtype = found.pair.dtype
    return {"found": found, "fields": list(field_widths(dtype)), "rows": [split(one, dtype) for one in found.elements]}


def _listed(result: Result) -> list[Outcome]:
    return result.outcomes if result.compared <= MOST_LISTED_TENSORS else result.unequal[:MOST_LISTED_TENSORS]
