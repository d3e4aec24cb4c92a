"""Finds where everything lies in a llama.cpp state file.

The file does not say which kinds of memory it holds, whether it has streams, whether cells carry extra fields, or
whether there are values. Each variant is tried, and one stands only if every field is plausible and it ends where
the file does.
"""

import itertools
from dataclasses import dataclass, field
from functools import partial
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
_MOST_SEQUENCES = 256
_MOST_TYPE = 255


class Block(NamedTuple):
    """A block holds one layer's rows, one for each cell."""

    type: int
    row_bytes: int
    offset: int
    transposed: bool = False


@dataclass
class Stream:
    """A stream holds the cells of one sequence, or of all where the cache is unified."""

    positions: Array  # of the cells, in the file's order
    owners: dict[int, Array]  # the cells of each sequence; empty where the file names none
    parts: dict[str, list[Block]] = field(default_factory=dict)  # "keys" and "values", or "conv" and "state"
    rotations: dict[str, int] | None = None

    @property
    def recurrent(self) -> bool:
        return "conv" in self.parts


Section = list[Stream]  # one kind of memory; only the streams that have cells are listed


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
    has_streams: bool
    extras: int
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
        variants = [_Variant(True, extras, version == versions[-1]) for extras in _CELL_EXTRAS]
        if version == versions[0]:  # streams came in the summer of 2025, with no new version
            variants.append(_Variant(False, 0, False))
        for variant, start in itertools.product(variants, starts):
            if sections := _sections(file, start, variant, _MOST_SECTIONS, errors):
                return Layout(kind, version, tokens, name.decode(errors="replace") if name else None, sections)
    except _ParseError as error:
        errors.append(error)
    farthest = max(errors, key=lambda error: error.at, default=_ParseError(cursor.at, "no cache follows"))
    raise CacheOracleError(
        f"{file.path} is no whole llama.cpp {kind} file: at byte {farthest.at:,} of {file.size:,}, {farthest.fault}. "
        "If it is cut short, save it again."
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
    for parse in (
        (partial(_attention, has_values=True), partial(_attention, has_values=False), _recurrent) if most else ()
    ):
        cursor = _Cursor(file, at)
        try:
            section = parse(cursor, variant)
        except _ParseError as error:
            errors.append(error)
            continue
        if (rest := _sections(file, cursor.at, variant, most - 1, errors)) is not None:
            return [section, *rest]
    return None


def _attention(cursor: _Cursor, variant: _Variant, has_values: bool) -> Section:
    streams = cursor.number("the count of streams", _MOST_STREAMS) if variant.has_streams else 1
    cursor.expect(streams, "there is no stream")
    counts = (cursor.number("the count of cells", MOST_CELLS) for _ in range(streams))
    return [_stream(cursor, count, variant, has_values) for count in counts if count]


def _stream(cursor: _Cursor, count: int, variant: _Variant, has_values: bool) -> Stream:
    stream = _cells(cursor, count, variant.extras)
    cursor.expect(stream.owners or not variant.has_streams, "the cells belong to no sequence")
    transposed = cursor.number("the flag for transposed values", 1)
    layers = range(cursor.number("the count of layers", MOST_LAYERS))
    if variant.has_rotations:
        stream.rotations = {role: cursor.number("a rotation's size", 1 << 16) for role in ("keys", "values")}
    stream.parts["keys"] = [_rows(cursor, count) for _ in layers]
    if has_values:
        stream.parts["values"] = [(_columns if transposed else _rows)(cursor, count) for _ in layers]
    cursor.expect(all(block.row_bytes for blocks in stream.parts.values() for block in blocks), "a row is empty")
    return stream


def _cells(cursor: _Cursor, count: int, extras: int) -> Stream:
    """Each cell has a position, a count of sequences, any extra fields, and the id of each of those sequences."""
    positions: list[int] = []
    owners: dict[int, list[int]] = {}
    words: list[int] = []
    at = 0
    for cell in range(count):
        if len(words) - at < 2 + extras + _MOST_SEQUENCES:
            cursor.skip(4 * at)
            size = min(1 << 16, (cursor.file.size - cursor.at) // 4 * 4)
            words, at = cursor.file.read(cursor.at, size).view("<i4").tolist(), 0
        cursor.expect(len(words) - at >= 2, "more cells should follow")
        position, sequences = words[at : at + 2]
        cursor.expect(position >= 0 and 0 <= sequences <= _MOST_SEQUENCES, "a cell has no valid position or count")
        positions.append(position)
        at += 2 + extras + sequences
        for owner in words[at - sequences : at]:
            cursor.expect(0 <= owner < _MOST_SEQUENCES, "a cell has no valid sequence")
            owners.setdefault(owner, []).append(cell)
    cursor.skip(4 * at)
    return Stream(np.array(positions), {owner: np.array(cells) for owner, cells in owners.items()})


def _rows(cursor: _Cursor, count: int) -> Block:
    kind, row_bytes = cursor.number("a ggml type", _MOST_TYPE), cursor.number("a row's size", 1 << 40, 8)
    return Block(kind, row_bytes, cursor.skip(count * row_bytes))


def _columns(cursor: _Cursor, count: int) -> Block:
    kind = cursor.number("a ggml type", _MOST_TYPE)
    row_bytes = cursor.number("an element's size", 8) * cursor.number("a row's width", 1 << 30)
    return Block(kind, row_bytes, cursor.skip(count * row_bytes), transposed=True)


def _recurrent(cursor: _Cursor, variant: _Variant) -> Section:
    count = cursor.number("the count of recurrent cells", _MOST_SEQUENCES)
    cursor.expect(count, "there is no recurrent cell")
    stream = _cells(cursor, count, 0)
    cursor.number("the flag for transposed states", 0)
    layers = cursor.number("the count of layers", MOST_LAYERS)
    # Only the layers that have a state are written, and their count is not. States are float32, whose type is 0.
    blocks: list[Block] = []
    while len(blocks) < 2 * layers and cursor.peek() == bytes(4):
        blocks.append(_rows(cursor, count))
    half, odd = divmod(len(blocks), 2)
    cursor.expect(half and not odd, "the recurrent states do not come in pairs")
    stream.parts = {"conv": blocks[:half], "state": blocks[half:]}
    return [stream]
