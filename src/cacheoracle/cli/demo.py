import tempfile
from contextlib import ExitStack
from pathlib import Path

import click

from cacheoracle.cli.options import PATH, device_option
from cacheoracle.cli.output import json_option, show
from cacheoracle.errors import CacheOracleError
from cacheoracle.files import whole_folder
from cacheoracle.progress import progress


@click.command()
@click.option("--keep", type=PATH, metavar="DIR", help="Leave the dumps and the small model in this new folder.")
@device_option
@json_option
def command(keep: Path | None, device: str | None, as_json: bool) -> int:
    """Name two planted mistakes, then compare caches bit for bit: a false alarm, a pass and a real bug.

    It uses small seeded models, and downloads nothing.
    """
    from cacheoracle.experiments.demo import run_demo
    from cacheoracle.experiments.demo_mistakes import plant_mistakes
    from cacheoracle.report.demo import demo_document, render_demo

    with ExitStack() as stack:
        if keep:
            folder = stack.enter_context(whole_folder(keep, _check_free))
        else:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        with progress("Running the model"):
            steps = run_demo(folder, device)
        mistakes = plant_mistakes(folder, device)
        document = demo_document(mistakes, steps)
        show(as_json, lambda: document, lambda: render_demo(mistakes, steps))
    return 0 if document["passed"] else 1


def _check_free(path: Path) -> None:
    if path.exists():
        raise CacheOracleError(f"{path} exists. Give --keep a new folder.")
