import re
from dataclasses import replace
from pathlib import Path

import click

from cacheoracle.cli.options.dump import export_option
from cacheoracle.cli.options.model import dump_option, layer_option, model_options_without
from cacheoracle.cli.output import json_option, show
from cacheoracle.formats.dump.files import check_replaceable, measure, write_dump
from cacheoracle.pin.settings import Settings
from cacheoracle.report.trace import origin_document, render_origin, render_trace, trace_document


@click.command()
@model_options_without("bank_policy", "restore")
@layer_option
@dump_option("trace")
@export_option
@click.option("--origin", "name", metavar="TENSOR", help="Follow one element of this tensor back. Needs --index.")
@click.option("--index", metavar="0,1,0,2", help="The element, as `diff` prints it.")
@json_option
def command(
    settings: Settings,
    layers: frozenset[int],
    dump_path: Path | None,
    exports: tuple[str, ...],
    name: str | None,
    index: str | None,
    as_json: bool,
) -> int:
    """Record the tensors inside each layer (probes), in order of execution, or follow one element to its origin.

    The model also runs without probes, and the status is 1 if probing changed a bit.
    """
    if (name is None) != (index is None):
        raise click.UsageError("--origin and --index go together, as in --origin layers.35.keys --index 0,1,0,2.")
    if name is not None and index is not None:
        if dump_path or exports or layers:
            raise click.UsageError("--origin writes no dump and finds its own layers. Leave out --dump and --layer.")
        return _follow(settings, name, index, as_json)

    from cacheoracle.experiments.trace.probes import trace
    from cacheoracle.reference.session import Reference

    path = dump_path or (Path("trace") if exports else None)
    if path:
        check_replaceable(path, "trace")
    found = trace(Reference(settings), layers)
    dump = write_dump(found.dump, path, exports=exports) if path else measure(found.dump)
    found = replace(found, dump=dump)
    show(as_json, lambda: trace_document(found, path), lambda: render_trace(found, path))
    return found.exit_status


def _follow(settings: Settings, name: str, index: str, as_json: bool) -> int:
    if not re.fullmatch(r"\[?\s*[0-9]{1,18}(\s*,\s*[0-9]{1,18})*\s*\]?", index):
        raise click.UsageError(f"--index {index} is not a list of whole numbers. Write it like 0,1,0,2.")
    if settings.uses_torch:
        raise click.UsageError("--origin follows MLX's operations. Use --runtime mlx-lm, or trace without --origin.")

    from cacheoracle.experiments.trace.origin import origin
    from cacheoracle.reference.session import Reference

    found = origin(Reference(settings), name, tuple(map(int, re.findall("[0-9]+", index))))
    show(as_json, lambda: origin_document(found), lambda: render_origin(found))
    return found.exit_status
