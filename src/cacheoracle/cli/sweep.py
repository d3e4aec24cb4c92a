from pathlib import Path
from typing import Any, Literal

import click

from cacheoracle.align.options import ReadOptions
from cacheoracle.cli.options import FILE, PATH
from cacheoracle.cli.options.criteria import check_outputs, criteria_options, html_option
from cacheoracle.cli.options.reading import read_options
from cacheoracle.cli.output import json_option, show


@click.command()
@click.argument("native", type=PATH)
@click.argument("oracle", type=PATH)
@click.option(
    "--over",
    type=click.Choice(["steps", "batches"]),
    help="Whether each sample starts from the weights that the last one left, or stands alone. Default: by name.",
)
@click.option("--envelope", type=FILE, help="Pass if every error is within this file's bounds.")
@click.option("--write-envelope", "measured", type=FILE, help="Write the measured errors as bounds.")
@click.option("--margin", type=float, help="How many times the measured errors that envelope allows. Default: 2.")
@criteria_options
@read_options
@html_option
@json_option
def command(
    native: Path,
    oracle: Path,
    over: Literal["steps", "batches"] | None,
    envelope: Path | None,
    measured: Path | None,
    margin: float | None,
    reading: ReadOptions,
    html: Path | None,
    as_json: bool,
    **asked: Any,
) -> int:
    """Compare two series of dumps, over training steps or batches.

    NATIVE and ORACLE are folders with one dump in them for each sample, such as step-000/ and step-001/.
    """
    from cacheoracle.experiments.sweep.envelope import DEFAULT_MARGIN, check_replaceable, read_envelope, write_envelope
    from cacheoracle.experiments.sweep.run import sweep
    from cacheoracle.judge.criteria import make_criteria
    from cacheoracle.report.sweep import render_sweep, sweep_document

    criteria = make_criteria(**asked)
    if envelope and (criteria.tolerance or criteria.accept_noise):
        raise click.UsageError("An envelope is a tolerance of its own. Leave out --atol, --rtol and --tolerance.")
    if margin is not None and not (measured and 1 <= margin < 1e300):
        raise click.UsageError("--margin takes a finite number of at least 1, and goes with --write-envelope.")
    check_outputs((html,), (native, oracle, envelope))
    check_outputs((html, measured), (envelope,))
    if measured:
        check_replaceable(measured)
    found = sweep(native, oracle, criteria, reading, over, read_envelope(envelope) if envelope else None)
    if html:
        from cacheoracle.report.html.sweep_page import write_sweep_html

        write_sweep_html(found, html)
    if measured:
        write_envelope(found.envelope(margin or DEFAULT_MARGIN), measured)
    show(as_json, lambda: sweep_document(found, measured), lambda: render_sweep(found, measured))
    return found.exit_status
