"""The options that say how to read a foreign dump."""

import functools
from collections.abc import Callable
from typing import Any

import click

from cacheoracle.formats.options import ReadOptions
from cacheoracle.tensors.dtypes import dtype_named

_OPTIONS = (
    click.option("--shape", metavar="1,2,46,256", help="The shape of headerless files. Default: the counterpart's."),
    click.option("--dtype", help="The dtype of files that do not state one."),
    click.option("--axes", metavar="position,head,dim", help="The order of the axes of keys and values."),
    click.option("--stage", help="The stage of tensors that name none."),
    click.option("--ignore", multiple=True, metavar="GLOB", help="Leave out these files or tensors. Repeatable."),
)


def read_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the options, and passes them to the command as `reading`."""

    @functools.wraps(command)
    def wrapper(
        shape: str | None, dtype: str | None, axes: str | None, stage: str | None, ignore: tuple[str, ...], **rest: Any
    ) -> Any:
        reading = ReadOptions(
            shape=tuple(map(int, shape.split(","))) if shape else None,
            dtype=dtype_named(dtype) if dtype else None,
            axes=tuple(axes.split(",")) if axes else None,
            stage=stage,
            ignore=ignore,
        )
        return command(reading=reading, **rest)

    for option in reversed(_OPTIONS):
        wrapper = option(wrapper)
    return wrapper
