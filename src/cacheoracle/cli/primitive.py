from pathlib import Path
from typing import Any

import click

from cacheoracle.cli.options import PATH, device_option
from cacheoracle.cli.options.dump import export_option
from cacheoracle.cli.options.model import dump_option
from cacheoracle.cli.output import json_option, show


@click.command()
@click.argument("operation")
@click.option("--arg", "constants", multiple=True, metavar="[NAME=]VALUE", help="A constant. `_` places an array.")
@click.option("--input", "inputs", multiple=True, metavar="SHAPE[:KIND]", help="An array argument, such as 4,32.")
@click.option("--dtype", help="bfloat16 (the default), float16 or float32.")
@device_option
@click.option("--seed", type=click.IntRange(min=0), default=0, help="Seeds the samples and the incoming gradient.")
@click.option("--backward", metavar="MODULE:FUNCTION", help="A backward to check in place of MLX's own.")
@click.option("--inverse", metavar="MODULE:FUNCTION", help="The function that dequantizes the operation's outputs.")
@click.option("--step", type=float, help="The quantization step, where no output states it.")
@click.option("--native", "natives", multiple=True, type=PATH, help="Check a native kernel's dump. Repeat for reruns.")
@dump_option("primitive")
@export_option
@json_option
def command(
    inputs: tuple[str, ...],
    dtype: str | None,
    seed: int,
    step: float | None,
    natives: tuple[Path, ...],
    dump_path: Path | None,
    exports: tuple[str, ...],
    as_json: bool,
    **naming: Any,
) -> int:
    """Test one operation for overflow, wrong gradients, changed inputs and results that do not repeat.

    OPERATION is a name in mlx.core or mlx.nn, or module:function, or file.py:function.
    """
    from cacheoracle.align.load import load
    from cacheoracle.align.options import ReadOptions
    from cacheoracle.experiments.primitive.audit import audit_native, audit_operation
    from cacheoracle.experiments.primitive.samples import Input
    from cacheoracle.formats.dump.files import check_replaceable, write_dump
    from cacheoracle.reference.mlx.operations.operation import Named
    from cacheoracle.report.primitive import audit_document, render_audit
    from cacheoracle.tensors.dtypes import dtype_named
    from cacheoracle.text import safe

    dump_path = dump_path or (Path("primitive") if exports else None)
    named = Named(naming.pop("operation"), **naming)
    if natives:
        if inputs or dump_path or named.backward:
            raise click.UsageError(
                "--native brings its own inputs and gradients. Leave out --input, --backward, --dump."
            )
        if len({path.resolve() for path in natives}) < len(natives):
            raise click.UsageError("--native names one dump twice, which says nothing of whether the kernel repeats.")
        reading = ReadOptions(dtype=dtype_named(dtype) if dtype else None)
        audit = audit_native(named, [load(path, reading) for path in natives], step=step)
    else:
        if dump_path:
            check_replaceable(dump_path, "primitive")
        shapes = [Input.parse(text) for text in inputs]
        audit = audit_operation(named, dtype_named(dtype or "bfloat16"), shapes, seed=seed, step=step)
        if dump_path:
            write_dump(audit.dump, dump_path, exports=exports)
    written = f"\n\nWrote {safe(dump_path)}. Compare a kernel's results with `cacheoracle diff`." if dump_path else ""
    show(
        as_json,
        lambda: audit_document(audit) | {"dump": dump_path and str(dump_path)},
        lambda: render_audit(audit) + written,
    )
    return audit.exit_status
