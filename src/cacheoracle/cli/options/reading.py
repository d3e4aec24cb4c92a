"""The options that say how to read a foreign dump."""

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from cacheoracle.align.options import OPTION_NAMES, ReadOptions, parse_options
from cacheoracle.cli.options import Command, with_options
from cacheoracle.pin.location import locate_pin

_OPTIONS = (
    click.option("--shape", metavar="1,2,46,256", help="The shape of headerless files. Default: the other side's."),
    click.option("--dtype", help="The dtype of files that do not state one."),
    click.option("--axes", metavar="position,head,dim", help="The order in memory of the axes of keys and values."),
    click.option("--skip", metavar="BYTES", help="The size of a header before the elements of headerless files."),
    click.option("--pattern", multiple=True, metavar="kv{layer}_{role}", help="How to read names. Repeatable."),
    click.option("--ignore", multiple=True, metavar="GLOB", help="Leave out these files or tensors. Repeatable."),
    click.option("--stage", help="Read only this stage. Tensors that name none belong to it."),
    click.option("--sequence", metavar="N", help="Read only this sequence of a batch, counted from 0."),
    click.option("--positions", metavar="START:STOP", help="Compare only these of the oracle's rows."),
    click.option("--layer-map", metavar="0=3,1=7", help="The oracle's number for each layer, or a shift such as -1."),
    click.option(
        "--rope-layout", metavar="paired|split|same", help="The order of the keys' rotary dims, if not the oracle's."
    ),
    click.option("--rotation", metavar="hadamard[:N]|none", help="A rotation to undo in keys and values."),
)


def read_options(command: Command) -> Command:
    """Add the options, and pass them to the command as `reading`. They override the pin's `[native]` table."""

    @functools.wraps(command)
    def wrapper(**given: Any) -> Any:
        flags = {name: value for name in OPTION_NAMES if (value := given.pop(name)) not in (None, ())}
        return command(reading=parse_options(flags, base=_pinned(given, flags)), **given)

    return with_options(wrapper, *_OPTIONS)


def _pinned(given: dict[str, Any], flags: dict[str, Any]) -> ReadOptions:
    """The `[native]` table describes the user's engine, so it is not applied to a dump that cacheoracle made."""
    if (path := locate_pin()) is None:
        return ReadOptions()
    from cacheoracle.formats.dump.files import find_manifest
    from cacheoracle.pin.file import read_pin

    pin = read_pin(path)
    if "native" not in pin.tables:
        return ReadOptions()
    table = pin.tables["native"]
    options = parse_options(table, f"{pin.path}: [native]")
    parameters = click.get_current_context().command.params
    native = next((given.get(str(each.name)) for each in parameters if isinstance(each, click.Argument)), None)
    if isinstance(native, Path) and (manifest := find_manifest(native)) and manifest.dump.kind != "foreign":
        return ReadOptions()
    used = "; ".join(f"{key} {value}" for key, value in table.items() if key.replace("-", "_") not in flags)
    return replace(options, notes=(f"From [native] in {pin.path}: {used}.",) if used else ())
