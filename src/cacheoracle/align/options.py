"""Parses what a user declares about a foreign dump, by flags or in the pin's `[native]` table."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from cacheoracle.align.layer_map import LayerMap, parse_layer_map
from cacheoracle.align.patterns import Pattern, parse_pattern
from cacheoracle.align.representation import RopeLayout, parse_rope_layout, parse_rotation
from cacheoracle.errors import CacheOracleError
from cacheoracle.formats.limits import MOST_AXES
from cacheoracle.formats.readers import FileOptions
from cacheoracle.tensors.dtypes import DTYPES, DType, find_dtype
from cacheoracle.tensors.sources import Shape
from cacheoracle.text import close_names

FREE = -1  # in a declared shape, the size that follows from the file's

_AXIS_WORDS = {
    "batch": ("b", "batches", "block", "blocks", "page", "pages"),
    "head": ("h", "heads", "kv_head", "kv_heads"),
    "position": ("p", "pos", "positions", "seq", "sequence", "token", "tokens", "t", "s", "slot", "slots"),
    "dim": ("d", "dims", "head_dim"),
    "layer": ("l", "layers"),
    "role": ("kv",),
}
_AXES = {word: axis for axis, words in _AXIS_WORDS.items() for word in (axis, *words)}


@dataclass(frozen=True)
class ReadOptions(FileOptions):
    shape: Shape | None = None  # of headerless files
    axes: tuple[str, ...] | None = None  # the order in memory of the axes of keys and values
    pattern: tuple[Pattern, ...] = ()  # how to read names
    positions: tuple[int, int | None] | None = None  # the oracle's rows to compare: start, and one past the end
    layer_map: LayerMap | None = None
    rope_layout: RopeLayout | None = None
    rotation: Mapping[str, int] | None = None  # the size of the Hadamard blocks, by role; 0 for none
    notes: tuple[str, ...] = ()  # for the report: where these came from, if not from the command line

    def for_oracle(self) -> "ReadOptions":
        """Return the part that says how to open files. The rest says how the native differs from the oracle."""
        return ReadOptions(dtype=self.dtype, skip=self.skip, ignore=self.ignore, pattern=self.pattern)


def parse_options(table: Mapping[str, Any], where: object = None, base: ReadOptions | None = None) -> ReadOptions:
    """Return `base` with the table's entries in place of its own. Without `where`, messages name them as flags."""
    if not isinstance(table, Mapping):
        raise CacheOracleError(f"{where} is {table!r:.60}, not a table. Write it as lines of key = value.")
    parsed: dict[str, Any] = {}
    for key, value in table.items():
        field = key.replace("-", "_")
        subject = f"--{key.replace('_', '-')}" if where is None else f"{where}: {key}"
        if field not in _PARSERS:
            close = close_names(field.lower(), _PARSERS, 1)
            way_out = f"Did you mean {close[0]}?" if close else f"Use one of: {', '.join(_PARSERS)}."
            raise CacheOracleError(f"{subject} is no option for reading a dump. {way_out}")
        if field in parsed:
            raise CacheOracleError(f"{subject} is given twice, in two spellings. Remove one.")
        if value is None:
            continue
        try:
            parsed[field] = _PARSERS[field](value)
        except ValueError as error:
            raise CacheOracleError(f"{subject} is {value!r:.80}. {error}") from None
    return replace(base or ReadOptions(), **parsed)


def _items(value: object, separators: str = ",") -> list[str]:
    if isinstance(value, list | tuple):
        return [str(item).strip() for item in value]
    text = str(value).strip().strip("[]()").strip().removesuffix(",")
    return re.split(rf"\s*[{separators}]\s*|\s+", text)


def _shape(value: object) -> Shape:
    words = ["-1" if word in ("?", "*") else word for word in _items(value, ",x")]
    if not (0 < len(words) <= MOST_AXES and all(re.fullmatch("-1|[1-9][0-9]{0,14}", word) for word in words)):
        raise ValueError("Give positive sizes, as in 1,2,46,256; one may be ? to follow from the file's size.")
    if words.count("-1") > 1:
        raise ValueError("Only one size can follow from the file's size: give the others.")
    return tuple(map(int, words))


def _dtype(value: object) -> DType:
    if isinstance(value, DType):
        return value
    if dtype := find_dtype(str(value).strip()):
        return dtype
    raise ValueError(f"Use one of: {', '.join(DTYPES)}.")


def _axes(value: object) -> tuple[str, ...]:
    axes = tuple(_AXES.get(word.lower(), "") for word in _items(value))
    if "" in axes or len(set(axes)) < len(axes) or not {"position", "dim"} <= set(axes):
        raise ValueError(
            "Name position and dim, and any of batch, head, layer and role, each once and the slowest first, "
            "as in position,head,dim."
        )
    return axes


def _skip(value: object) -> int:
    if not re.fullmatch("[0-9]{1,18}", str(value).strip()):
        raise ValueError("Give a number of bytes, as in 16.")
    return int(str(value))


def _sequence(value: object) -> int:
    if not re.fullmatch("[0-9]{1,9}", str(value).strip()):
        raise ValueError("Give the number of a sequence, counted from 0.")
    return int(str(value))


def _stage(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("Give the name of a stage, as in cold-prefill.")
    return value.strip()


def _texts(value: object) -> tuple[str, ...]:
    items = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not all(isinstance(item, str) and item for item in items):
        raise ValueError("Give a text that is not empty, or a list of such texts.")
    return tuple(map(str, items))


def _positions(value: object) -> tuple[int, int | None]:
    ends = isinstance(value, list | tuple) and ":".join("" if end is None else str(end) for end in value)
    match = re.fullmatch(r"\s*([0-9]{0,15})\s*(?::|\.\.)\s*([0-9]{0,15})\s*", ends or str(value))
    if match is None or (match[2] and int(match[2]) <= int(match[1] or 0)):
        raise ValueError("Give START:STOP, where STOP is one past the last position, as in 0:40 or 8: for the rest.")
    return int(match[1] or 0), int(match[2]) if match[2] else None


_PARSERS: dict[str, Callable[[Any], object]] = {
    "shape": _shape,
    "dtype": _dtype,
    "axes": _axes,
    "skip": _skip,
    "stage": _stage,
    "sequence": _sequence,
    "ignore": _texts,
    "pattern": lambda value: tuple(map(parse_pattern, _texts(value))),
    "positions": _positions,
    "layer_map": parse_layer_map,
    "rope_layout": parse_rope_layout,
    "rotation": parse_rotation,
}
OPTION_NAMES = tuple(_PARSERS)
