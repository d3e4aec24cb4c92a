from dataclasses import replace
from pathlib import Path

import click

from cacheoracle.align.load import load
from cacheoracle.align.options import ReadOptions
from cacheoracle.align.untyped import untyped_error
from cacheoracle.cli.options import PATH
from cacheoracle.cli.options.reading import read_options
from cacheoracle.cli.output import json_option, show
from cacheoracle.formats.dump.files import measure
from cacheoracle.report.listing import dump_document, render_origin, render_tensors, summary
from cacheoracle.text import safe


@click.command()
@click.argument("path", metavar="DUMP", type=PATH)
@read_options
@json_option
def command(path: Path, reading: ReadOptions, as_json: bool) -> int:
    """List a dump: its origin, and each tensor's shape, hashes, NaNs and infinities.

    The hashes of a cacheoracle dump come from its manifest; `verify` checks them against the bytes.
    """
    dump = load(path, reading)
    if untyped := next((tensor for tensor in dump.tensors if tensor.hints.untyped), None):
        raise untyped_error(untyped)
    dump = replace(measure(dump), label=str(path))
    head = safe(f"{dump.label}: a {dump.kind} dump of {summary(dump)}")
    show(
        as_json,
        lambda: dump_document(dump),
        lambda: f"{head}\n{render_origin(dump)}".rstrip() + f"\n\n{render_tensors(dump)}",
    )
    return 0
