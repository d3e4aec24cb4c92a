"""Finds where everything lies in a llama.cpp state file.

The file does not say which kinds of memory it holds, whether cells carry extra fields, or whether there are values.
Each variant is tried, and one stands only if every field is plausible and it ends where the file does.
"""

import itertools
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from cacheoracle.errors import CacheOracleError
from cacheoracle.formats.limits import MOST_CELLS, MOST_LAYERS
from cacheoracle.tensors.dtypes import Array
from cacheoracle.tensors.sources import TensorFile

_KINDS = {b"nsgg": ("session", (9, 10, 11)), b"qsgg": ("sequence", (2, 3, 4))}  # the last of each records rotations
_APPENDICES = (b"SCKP", b"SDFT")  # the server's checkpoints and draft state, which follow the cache
_CELL_EXTRAS = (0, 2, 3)  # words after each cell's count: none, a 2-D position, or that and a token
_MOST_SECTIONS = 4
_MOST_STREAMS = 256
_MOST_TYPE = 255


class Block(NamedTuple):
    """A block holds one layer's rows, one for each cell."""

    type: int
    row_bytes: int
    offset: int
    transposed: bool = False


@dataclass
class Section:
    positions: Array  # of the cells, in the file's order
    parts: dict[str, list[Block]] = field(default_factory=dict)  # "keys" and "values", or "conv" and "state"
    rotations: dict[str, int] | None = None

    @property
    def recurrent(self) -> bool:
        return "conv" in self.parts


class Layout(NamedTuple):
    kind: str
    version: int
    tokens: Array
    architecture: str | None
    sections: list[Section]


class _ParseError(Exception):
    def __init__(self, at: int, fault: str) -> None:
        self.at, self.fault = at, fault


class _Cursor:
    def __init__(self, file: TensorFile, at: int) -> None:
        self.file, self.at = file, at

    def expect(self, holds: object, fault: str) -> None:
        if not holds:
            raise _ParseError(self.at, fault)

    def skip(self, count: int) -> int:
        self.expect(self.at + count <= self.file.size, f"{count:,} more bytes should follow")
        self.at += count
        return self.at - count

    def take(self, count: int) -> Array:
        return self.file.read(self.skip(count), count)

    def number(self, what: str, most: int, size: int = 4) -> int:
        value = int.from_bytes(self.take(size).tobytes(), "little")
        self.expect(value <= most, f"{what} is {value:,}, and the limit is {most:,}")
        return value

    def peek(self) -> bytes:
        return self.file.read(self.at, min(4, self.file.size - self.at)).tobytes()

    @property
    def finished(self) -> bool:
        return self.at == self.file.size or self.peek() in _APPENDICES


class _Variant(NamedTuple):
    extras: int
    has_values: bool
    has_rotations: bool


def read_layout(file: TensorFile) -> Layout:
    cursor = _Cursor(file, 0)
    if cursor.peek() not in _KINDS:
        raise CacheOracleError(f"{file.path} does not start as a llama.cpp state file does. Check its extension.")
    kind, versions = _KINDS[cursor.take(4).tobytes()]
    errors: list[_ParseError] = []
    try:
        version = cursor.number("the version", 1 << 32)
        if version not in versions:
            raise CacheOracleError(
                f"{file.path} is a llama.cpp {kind} file of version {version}; versions {versions[0]} to "
                f"{versions[-1]} are read. Save it with a build that writes one of those, or upgrade cacheoracle."
            )
        tokens = cursor.take(4 * cursor.number("the count of tokens", MOST_CELLS)).view("<i4")
        name = cursor.take(cursor.number("the architecture's length", 256)).tobytes() if kind == "session" else None
        starts = [cursor.at, *(_after_outputs(cursor) if (kind, version) == ("session", 9) else ())]
        for start, extras, has_values in itertools.product(starts, _CELL_EXTRAS, (True, False)):
            variant = _Variant(extras, has_values, version == versions[-1])
            if sections := _sections(file, start, variant, _MOST_SECTIONS, errors):
                return Layout(kind, version, tokens, name.decode(errors="replace") if name else None, sections)
    except _ParseError as error:
        errors.append(error)
    farthest = max(errors, key=lambda error: error.at, default=_ParseError(cursor.at, "no cache follows"))
    raise CacheOracleError(
        f"{file.path} is no whole llama.cpp {kind} file: at byte {farthest.at:,} of {file.size:,}, {farthest.fault}. "
        "If it is cut short, save it again. A file must hold one sequence, as a saved slot does."
    )


def _after_outputs(head: _Cursor) -> list[int]:
    """Older builds put output ids, logits and embeddings before the cache."""
    cursor = _Cursor(head.file, head.at)
    try:
        for size in (4, 8, 8):
            cursor.skip(4 * cursor.number("a count", head.file.size, size))
    except _ParseError:
        return []
    return [cursor.at]


def _sections(
    file: TensorFile, at: int, variant: _Variant, most: int, errors: list[_ParseError]
) -> list[Section] | None:
    if _Cursor(file, at).finished:
        return []
    for parse in (_attention, _recurrent) if most else ():
        cursor = _Cursor(file, at)
        try:
            section = parse(cursor, variant)
        except _ParseError as error:
            errors.append(error)
            continue
        if (rest := _sections(file, cursor.at, variant, most - 1, errors)) is not None:
            return [section, *rest]
    return None


def _attention(cursor: _Cursor, variant: _Variant) -> Section:
    section = Section(np.empty(0, np.int32))
    streams = cursor.number("the count of streams", _MOST_STREAMS)
    cursor.expect(streams, "there is no stream")
    for _ in range(streams):
        if count := cursor.number("the count of cells", MOST_CELLS):
            cursor.expect(not section.parts, "a second sequence begins")
            section = _stream(cursor, count, variant)
    return section


def _stream(cursor: _Cursor, count: int, variant: _Variant) -> Section:
    cells = cursor.take(4 * count * (3 + variant.extras)).view("<i4").reshape(count, -1)
    cursor.expect((cells[:, 1] == 1).all() and (cells[:, -1] == cells[0, -1]).all(), "the cells are not one sequence's")
    cursor.expect(cells[:, 0].min() >= 0, "a cell has a negative position")
    transposed = cursor.number("the flag for transposed values", 1)
    layers = range(cursor.number("the count of layers", MOST_LAYERS))
    section = Section(cells[:, 0].copy())
    if variant.has_rotations:
        section.rotations = {role: cursor.number("a rotation's size", 1 << 16) for role in ("keys", "values")}
    section.parts["keys"] = [_rows(cursor, count) for _ in layers]
    if variant.has_values:
        section.parts["values"] = [(_columns if transposed else _rows)(cursor, count) for _ in layers]
    cursor.expect(all(block.row_bytes for blocks in section.parts.values() for block in blocks), "a row is empty")
    return section


def _rows(cursor: _Cursor, count: int) -> Block:
    kind, row_bytes = cursor.number("a ggml type", _MOST_TYPE), cursor.number("a row's size", 1 << 40, 8)
    return Block(kind, row_bytes, cursor.skip(count * row_bytes))


def _columns(cursor: _Cursor, count: int) -> Block:
    kind = cursor.number("a ggml type", _MOST_TYPE)
    row_bytes = cursor.number("an element's size", 8) * cursor.number("a row's width", 1 << 30)
    return Block(kind, row_bytes, cursor.skip(count * row_bytes), transposed=True)


def _recurrent(cursor: _Cursor, variant: _Variant) -> Section:
    cursor.expect(cursor.number("the count of recurrent cells", 1), "there is no recurrent cell")
    position = cursor.number("a position", (1 << 31) - 1)
    cursor.skip(4 * cursor.number("a cell's count of sequences", 1))
    cursor.number("the flag for transposed states", 0)
    layers = cursor.number("the count of layers", MOST_LAYERS)
    # Only the layers that have a state are written, and their count is not. States are float32, whose type is 0.
    blocks: list[Block] = []
    while len(blocks) < 2 * layers and cursor.peek() == bytes(4):
        blocks.append(_rows(cursor, 1))
    half, odd = divmod(len(blocks), 2)
    cursor.expect(half and not odd, "the recurrent states do not come in pairs")
    return Section(np.array([position]), {"conv": blocks[:half], "state": blocks[half:]})
