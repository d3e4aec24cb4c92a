from pathlib import Path
from typing import Any

import click

from cacheoracle.align.load import load, read
from cacheoracle.align.options import ReadOptions
from cacheoracle.cli.options import PATH, SectionedCommand
from cacheoracle.cli.options.criteria import SECTIONS, check_outputs, criteria_options, report_options
from cacheoracle.cli.options.reading import read_options
from cacheoracle.cli.output import json_option
from cacheoracle.cli.reports import write_reports
from cacheoracle.judge.criteria import make_criteria
from cacheoracle.judge.verdict import judge


@click.command(cls=SectionedCommand, sections=SECTIONS)
@click.argument("native", type=PATH)
@click.argument("oracle", type=PATH)
@criteria_options
@click.option("--floor", type=PATH, help="The reference in another dtype, to measure the noise.")
@read_options
@report_options
@json_option
def command(
    native: Path,
    oracle: Path,
    floor: Path | None,
    reading: ReadOptions,
    html: Path | None,
    markdown: bool,
    coordinates: Path | None,
    as_json: bool,
    **asked: Any,
) -> int:
    """Compare two dumps bit for bit, and say where and why they differ.

    NATIVE is the engine's dump and ORACLE the reference's. Each is a folder or a file.
    """
    check_outputs((html, coordinates), (native, oracle, floor))
    criteria = make_criteria(floor=load(floor, reading.for_oracle()) if floor else None, **asked)
    result = judge(read(native, reading), read(oracle, reading.for_oracle()), criteria, reading)
    write_reports(result, html, coordinates, markdown, as_json)
    return result.exit_status
