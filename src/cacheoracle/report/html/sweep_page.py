"""The page of a sweep."""

import re
from pathlib import Path

from cacheoracle.experiments.sweep.errors import label_of
from cacheoracle.experiments.sweep.run import Sweep
from cacheoracle.files import write_text
from cacheoracle.report import sweep_sentences as words
from cacheoracle.report.grid import EQUAL
from cacheoracle.report.html.page import fill
from cacheoracle.report.html.plot import Plot, plot
from cacheoracle.report.sentences import side_by_side

MOST_ROWS = 1000
MOST_REMARKS = 20


def write_sweep_html(sweep: Sweep, path: Path) -> None:
    probes = [(label_of(key), row) for key, row in sweep.tally.probes.items()]
    page = fill(
        "sweep.html",
        verdict=sweep.verdict,
        native=str(sweep.native),
        oracle=str(sweep.oracle),
        headline=words.headline(sweep),
        findings=words.findings(sweep),
        course=_course(sweep),
        measured=words.samples(sweep, len(sweep.together)),
        columns=words.COLUMNS,
        tiers=words.table_rows(sweep.tally.tiers().items()),
        probes=words.table_rows(probes[:MOST_ROWS]),
        more_probes=max(len(probes) - MOST_ROWS, 0),
        events=[(each.name, label_of(each.events.probe), each.events) for each in sweep.together if each.events],
        most_rows=MOST_ROWS,
        warnings=words.warnings(sweep),
        notes=[*sweep.breaches[1:MOST_REMARKS], *sweep.first.notes[:MOST_REMARKS]],
        provenance=side_by_side(sweep.first),
    )
    write_text(path, page)


def _course(sweep: Sweep) -> Plot:
    errors = {
        tier: [EQUAL if (error := sample.errors.get(tier)) is None else error for sample in sweep.samples]
        for tier in sweep.samples[0].errors
    }
    marks = [(at, "event", "routing event") for at, sample in enumerate(sweep.together) if sample.events]
    if sweep.parted is not None:
        marks.append((0 if sweep.never_agreed else sweep.parted, "parted", "the runs diverge"))
    names = [sample.name for sample in sweep.samples]
    numbers = [re.fullmatch("[^0-9]*0*([0-9]+)", name) for name in names]
    labels = [match[1] for match in numbers if match]
    if len(set(labels)) < len(names):
        return plot("", names, errors, marks=marks)
    return plot("step" if sweep.over == "steps" else "batch", labels, errors, marks=marks)
