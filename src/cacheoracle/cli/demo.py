import tempfile
from contextlib import ExitStack
from pathlib import Path

import click

from cacheoracle.cli.options import PATH, device_option
from cacheoracle.cli.output import json_option, show
from cacheoracle.errors import CacheOracleError
from cacheoracle.files import whole_folder
from cacheoracle.progress import progress
from cacheoracle.report.demo import demo_document, render_demo


@click.command()
@click.option("--keep", type=PATH, metavar="DIR", help="Leave the dumps in this new folder.")
@device_option
@json_option
def command(keep: Path | None, device: str | None, as_json: bool) -> int:
    """Run the founding case: a false alarm from a snapshot, a pass, and a real defect.

    It uses the built-in seeded model, and downloads nothing.
    """
    from cacheoracle.experiments.demo import run_demo

    with ExitStack() as stack:
        if keep:
            folder = stack.enter_context(whole_folder(keep, _check_free))
        else:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        with progress("Running the model"):
            steps = run_demo(folder, device)
        show(as_json, lambda: demo_document(steps), lambda: render_demo(steps))
    return 0 if all(step.as_expected for step in steps) else 1


def _check_free(path: Path) -> None:
    if path.exists():
        raise CacheOracleError(f"{path} exists. Give --keep a new folder.")
