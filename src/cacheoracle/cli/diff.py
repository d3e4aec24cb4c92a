from pathlib import Path
from typing import Any

import click

from cacheoracle.cli.output import json_option, show
from cacheoracle.cli.reading import read_options
from cacheoracle.formats.load import load
from cacheoracle.formats.options import ReadOptions
from cacheoracle.judge.criteria import make_criteria
from cacheoracle.judge.verdict import judge
from cacheoracle.report.document import result_document
from cacheoracle.report.terminal import render

_FILE = click.Path(path_type=Path, dir_okay=False)


@click.command()
@click.argument("native", type=click.Path(path_type=Path))
@click.argument("oracle", type=click.Path(path_type=Path))
@click.option("--complete", is_flag=True, help="Fail if NATIVE lacks any tensor of ORACLE.")
@click.option("--atol", type=float, help="Accept this absolute error. It never accepts a NaN.")
@click.option("--rtol", type=float, help="Accept this error, relative to the oracle's value.")
@click.option("--tolerance", type=click.Choice(["noise"]), help="Pass where rounding noise is the sole cause.")
@click.option("--floor", type=click.Path(path_type=Path), help="The reference dumped in float32, to measure the noise.")
@click.option("--native-policy", multiple=True, metavar="GROUP=deep", help="The engine itself deep-clones this group.")
@read_options
@click.option("--coordinates", type=_FILE, help="Write every differing element to this CSV file.")
@json_option
def command(
    native: Path,
    oracle: Path,
    floor: Path | None,
    reading: ReadOptions,
    coordinates: Path | None,
    as_json: bool,
    **asked: Any,
) -> int:
    """Compare two dumps bit for bit, and say where and why they differ.

    NATIVE is the engine's dump and ORACLE the reference's. Each is a folder or a file.
    """
    criteria = make_criteria(floor=load(floor) if floor else None, **asked)
    result = judge(load(native, reading), load(oracle), criteria, reading)
    if coordinates:
        from cacheoracle.report.coordinates import write_coordinates

        write_coordinates(result, coordinates)
    show(as_json, lambda: result_document(result), lambda: render(result))
    return result.exit_status
