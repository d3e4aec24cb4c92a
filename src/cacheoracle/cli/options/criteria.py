"""What the commands that judge share: the options that loosen a verdict, and the files that they write."""

from collections.abc import Iterable
from pathlib import Path

import click

from cacheoracle.cli.options import FILE, Command, with_options
from cacheoracle.errors import CacheOracleError

SECTIONS = {"--complete": "What passes", "--shape": "How NATIVE is read, if its files do not say", "--html": "Reports"}

html_option = click.option("--html", type=FILE, help="Write the report, with pictures, as one page that works offline.")


def report_options(command: Command) -> Command:
    return with_options(
        command,
        html_option,
        click.option("--markdown", is_flag=True, help="Print the report as a block to paste into a bug report."),
        click.option("--coordinates", type=FILE, help="Write every differing element to this CSV file."),
    )


def tolerance_options(command: Command) -> Command:
    return with_options(
        command,
        click.option("--atol", type=float, help="Accept this absolute error. It never accepts a NaN."),
        click.option("--rtol", type=float, help="Accept this error, relative to the oracle's value."),
        click.option("--tolerance", type=click.Choice(["noise"]), help="Pass if only rounding differs."),
        click.option(
            "--max-hidden", type=float, help="The largest relative error that such a pass may miss. Default: 0.2."
        ),
    )


def criteria_options(command: Command) -> Command:
    """The options reach the command under the names that `make_criteria` takes."""
    return with_options(
        command,
        click.option("--complete", is_flag=True, help="Fail if NATIVE lacks any tensor of ORACLE."),
        tolerance_options,
        click.option(
            "--native-policy",
            multiple=True,
            metavar="GROUP=deep",
            help="Use this if your engine copies these layers with `x + zeros`.",
        ),
    )


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | None]) -> None:
    """A report must take the place of neither an input nor another report."""
    sources = [path.resolve() for path in inputs if path]
    taken: set[Path] = set()
    for path in filter(None, outputs):
        target = path.resolve()
        earlier_report = target.suffix.lower() in (".html", ".htm", ".csv")
        inside = not earlier_report and any(source in target.parents for source in sources)
        if target.is_file() and (target in sources or inside):
            raise CacheOracleError(f"{path} is part of the input, and would be lost. Write the report to another file.")
        if target in taken:
            raise CacheOracleError(f"{path} is named for two reports. Give each a file of its own.")
        taken.add(target)
