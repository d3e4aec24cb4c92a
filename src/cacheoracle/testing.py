"""Offers the comparison as an assertion, for pytest and unittest."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from cacheoracle.align.load import load
from cacheoracle.errors import CacheOracleError
from cacheoracle.experiments.recorder import Recorder
from cacheoracle.judge.result import Criteria
from cacheoracle.judge.verdict import judge
from cacheoracle.report.terminal import render
from cacheoracle.tensors.dump import Dump

__all__ = ["assert_bits_equal"]


def assert_bits_equal(native: Any, oracle: Any, *, name: str | None = None, complete: bool = True) -> None:
    """Raise an AssertionError that holds the report of `diff`, unless every bit is equal.

    Each side is a NumPy, MLX or PyTorch array, a dict or list of arrays, a Dump, or the path of a dump. `name` is what
    an array is called; as `layers.3.keys` it gets named axes, and finds its counterpart in a dump. With
    `complete=False` the native may hold only some of the oracle's tensors.
    """
    __tracebackhide__ = True
    dumps = _as_dump(native, "the native", name), _as_dump(oracle, "the oracle", name)
    try:
        result = judge(*dumps, Criteria(complete=complete))
    except CacheOracleError as error:
        raise AssertionError(str(error)) from None
    if not result.passed:
        raise AssertionError(click.unstyle(render(result)))


def _as_dump(side: Any, label: str, name: str | None) -> Dump:
    if isinstance(side, Dump):
        return side
    if isinstance(side, str | os.PathLike):
        return load(Path(side))
    recorder = Recorder()
    recorder.record(name or ("" if isinstance(side, Mapping) else "array"), side)
    return Dump(label, recorder.dump().tensors)
