from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from cacheoracle.align.options import ReadOptions, parse_options
from cacheoracle.cli.options import PATH
from cacheoracle.cli.options.criteria import tolerance_options
from cacheoracle.cli.options.model import dump_option, model_options_without
from cacheoracle.cli.output import json_option, show
from cacheoracle.pin.file import read_pin
from cacheoracle.pin.settings import Settings
from cacheoracle.tensors.dtypes import dtype_named


@click.command()
@click.argument("names", nargs=-1, metavar="[EXPERIMENT]...")
@model_options_without("policy")
@tolerance_options
@click.option("--drafts", type=int, default=4, metavar="K", help="decode, rollback: tokens in one forward. Default: 4.")
@click.option("--requests", type=PATH, metavar="FILE", help="pack: a JSON list of prompts or of lists of token ids.")
@click.option("--engine", metavar="COMMAND", help="pack: run the batches in this command, with {batches} and {out}.")
@click.option("--timeout", type=click.IntRange(1), default=600, metavar="SECONDS", help="For --engine. Default: 600.")
@click.option("--runs", type=PATH, metavar="DIR", help="pack: judge the folders A1, A2, B and A3 in this one.")
@dump_option("invariance")
@json_option
def command(
    names: tuple[str, ...],
    settings: Settings,
    atol: float | None,
    rtol: float | None,
    tolerance: str | None,
    max_hidden: float | None,
    requests: Path | None,
    dump_path: Path | None,
    as_json: bool,
    **rest: Any,
) -> int:
    """Run the model in two ways that should give the same bits. With no experiment named, all run.

    \b
    repeat    Do three fresh processes give the same bits?
    pack      Do requests change when others are batched with them?
    chunk     Does chunked prefill equal whole prefill?
    decode    Does one forward of K tokens equal K steps?
    rollback  Do rejected draft tokens change the cache?
    restore   Does a restored cache equal the original, and does its snapshot stay intact?
    causal    Does a later token change an earlier row?
    observer  Does snapshotting or probing change what is computed?

    --dump keeps the two sides of each experiment's first difference, for `diff`.
    """
    from cacheoracle.experiments.invariance import Options, run_invariance
    from cacheoracle.experiments.invariance.pack.requests import read_requests
    from cacheoracle.judge.criteria import make_criteria
    from cacheoracle.report.invariance import invariance_document, render_invariance

    options = Options(
        criteria=make_criteria(atol=atol, rtol=rtol, tolerance=tolerance, max_hidden=max_hidden),
        requests=read_requests(requests) if requests else None,
        reading=_reading(settings) if rest["engine"] or rest["runs"] else ReadOptions(),
        keep=dump_path,
        **rest,
    )
    result = run_invariance(settings, names, options)
    show(as_json, lambda: invariance_document(result), lambda: render_invariance(result))
    return result.exit_status


def _reading(settings: Settings) -> ReadOptions:
    """Both sides are the engine's, so of the pin's `[native]` only the part that opens and names files applies."""
    table = read_pin(Path(settings.origin)).tables.get("native", {}) if settings.origin else {}
    pinned = parse_options(table, f"{settings.origin}: [native]")
    dtype = pinned.dtype or (dtype_named(settings.dtype) if settings.dtype else None)
    return replace(pinned.for_oracle(), dtype=dtype, axes=pinned.axes, stage=pinned.stage)
