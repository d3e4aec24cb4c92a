"""Offers the comparison as an assertion, for pytest and unittest."""

import os
from collections.abc import Iterator, Mapping
from itertools import dropwhile
from pathlib import Path
from typing import Any

import click

from cacheoracle.align.load import load
from cacheoracle.errors import CacheOracleError
from cacheoracle.experiments.recorder import Recorder
from cacheoracle.judge.result import Criteria, Result
from cacheoracle.judge.verdict import judge
from cacheoracle.report.terminal import render
from cacheoracle.tensors.dump import Dump
from cacheoracle.tensors.sources import InMemory

__all__ = ["assert_bits_equal"]


def assert_bits_equal(native: Any, oracle: Any, *, name: str | None = None, complete: bool = True) -> None:
    """Raise an AssertionError that holds the report of `diff`, unless every bit is equal.

    Each side is a NumPy, MLX or PyTorch array, a dict or list of arrays, a Dump, or the path of a dump. `name` is what
    an array is called; as `layers.3.keys` it gets named axes, and finds its counterpart in a dump. With
    `complete=False` the native may hold only some of the oracle's tensors. Arrays must have the same shape,
    apart from leading axes of size 1.
    """
    __tracebackhide__ = True
    dumps = _as_dump(native, "the native", name), _as_dump(oracle, "the oracle", name)
    try:
        result = judge(*dumps, Criteria(complete=complete))
    except CacheOracleError as error:
        raise AssertionError(str(error)) from None
    if mismatch := next(_shape_mismatches(result), None):
        raise AssertionError(mismatch)
    if not result.passed:
        raise AssertionError(click.unstyle(render(result)))


def _shape_mismatches(result: Result) -> Iterator[str]:
    """`diff` reorders and reshapes what a file leaves open. An array in memory leaves nothing open."""
    given = [{(each.stage, each.name): each for each in dump.tensors} for dump in (result.native, result.oracle)]
    for pair in (outcome.stored.pair for outcome in result.outcomes if not outcome.stored.pair.lengths):
        sides = given[0][pair.native.stage, pair.native.name], given[1][pair.oracle.stage, pair.oracle.name]
        if any(isinstance(side.source, InMemory) for side in sides) and not any(
            side.hints.shapeless or side.hints.engine for side in sides
        ):
            native, oracle = (list(dropwhile(lambda size: size == 1, side.shape)) for side in sides)
            if native != oracle:
                yield f"{pair.label} has the shape {list(sides[0].shape)}, but the oracle's has {list(sides[1].shape)}."


def _as_dump(side: Any, label: str, name: str | None) -> Dump:
    if isinstance(side, Dump):
        return side
    if isinstance(side, str | os.PathLike):
        return load(Path(side))
    recorder = Recorder()
    recorder.record(name or ("" if isinstance(side, Mapping) else "array"), side)
    return Dump(label, recorder.dump().tensors)
