"""Reads the tensors of a llama.cpp state file.

The file has neither layer numbers nor head counts. Layers are numbered here in the file's order, and keys and values
are [position, width]; `align` settles the rest.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from cacheoracle.errors import CacheOracleError
from cacheoracle.formats.llamacpp.layout import Block, Stream, read_layout
from cacheoracle.formats.readers import FileOptions
from cacheoracle.tensors.dtypes import BFLOAT16, FLOAT16, FLOAT32, UINT8, Array
from cacheoracle.tensors.dump import Dump, Tensor
from cacheoracle.tensors.hints import LARGEST_BLOCK, Hints, Quantization
from cacheoracle.tensors.positions import Positions
from cacheoracle.tensors.sources import Box, InFile, Source, TensorFile, extent
from cacheoracle.tensors.views import Rows, Transposed
from cacheoracle.text import some

_PLAIN_TYPES = {0: FLOAT32, 1: FLOAT16, 30: BFLOAT16}
_USUAL_BLOCKS = {"keys": (LARGEST_BLOCK, 0, 64), "values": (64, 0, LARGEST_BLOCK)}


def read_llamacpp(path: Path, options: FileOptions) -> Dump:
    file = TensorFile(path)
    layout = read_layout(file)
    engine = {"engine": "llama.cpp", "file": f"{layout.kind} v{layout.version}"}
    dump = Dump(
        str(path), [], provenance=engine | ({"architecture": layout.architecture} if layout.architecture else {})
    )
    streams = [stream for section in layout.sections for stream in section]
    sequences = sorted({owner for stream in streams for owner in stream.owners})
    sequence = _picked(sequences, options.sequence, path)
    own = [stream for stream in streams if sequence in stream.owners or not stream.owners]
    if len(own) > len(layout.sections):
        raise CacheOracleError(f"{path} has one sequence in several streams, so it is damaged. Save it again.")
    first = 0
    for number, stream in enumerate(own):
        if number == 1 and _is_indexer(stream, own[0]):
            dump.tensors += _tensors(file, stream, sequence, 0, 0, member="1.")
            continue
        dump.tensors += _tensors(file, stream, sequence, number, first)
        first += max(map(len, stream.parts.values()), default=0)
    if not dump.tensors:
        raise CacheOracleError(f"{path} holds an empty cache. Save it after the prompt has been processed.")
    offset = 1 + max(int(stream.positions[_cells_of(stream, sequence)].max()) for stream in own)
    if any(tensor.role for tensor in dump.tensors):
        dump.state[None] = {"offset": offset}
    # The last token listed may not have been evaluated yet.
    tokens = _token_ids(layout.tokens)[:offset]
    if len(sequences) > 1:  # the file lists tokens for just one of them, and does not say which
        dump.notes.append(f"Sequence {sequence} of {path} was read. Its tokens are not in the file.")
    else:
        dump.tokens = tokens or None
    return dump


def _picked(sequences: list[int], asked: int | None, path: Path) -> int:
    if asked in sequences or (len(sequences) <= 1 and not (asked and sequences)):
        return asked if asked in sequences else min(sequences, default=0)
    raise CacheOracleError(f"{path} holds the sequences {some(sequences, 8)}. Pick one of them with --sequence.")


def _cells_of(stream: Stream, sequence: int) -> Array:
    return stream.owners.get(sequence, np.arange(stream.positions.size))


def _is_indexer(stream: Stream, first: Stream) -> bool:
    """With sparse attention, as in DeepSeek V3.2, the same layers have a second set of keys of another width."""
    latent, keys = first.parts.get("keys", []), stream.parts.get("keys", [])
    if "values" in first.parts or "values" in stream.parts or not np.array_equal(first.positions, stream.positions):
        return False
    return len(keys) == len(latent) > 0 and keys[0].row_bytes != latent[0].row_bytes


def _token_ids(words: Array) -> list[int]:
    """Newer servers wrap the ids: -1, a version, their count, the ids, and then any media."""
    if words.size > 2 and words[:2].tolist() == [-1, 1]:
        words = words[3 : 3 + max(int(words[2]), 0)]
    return [] if (words < 0).any() else list(words.tolist())


def _tensors(
    file: TensorFile, stream: Stream, sequence: int, number: int, first: int, member: str = ""
) -> list[Tensor]:
    tensors, cells = [], _cells_of(stream, sequence)
    runs = _runs(cells, stream.positions[cells], file.path)
    for part, blocks in stream.parts.items():
        for index, block in enumerate(blocks):
            if not block.row_bytes:  # a layer may have only one of the two recurrent states
                continue
            name = f"layers.{first + index}.{member}{part}"
            where = f"{file.path}:{name}"
            stored = _source(file, block, stream.positions.size, where)
            source = stored if runs == [(0, stored.shape[0])] else Rows(stored, 0, runs)
            hints = Hints(engine="llama.cpp", layer_group=number, own_window=True)
            tensor = Tensor(name, source.dtype, source.shape, source, origin=where, hints=hints)
            if stream.recurrent:
                tensors.append(replace(tensor, axes=("batch", "width"), group="recurrent"))
                continue
            quantization = stored.quantization if isinstance(stored, _Dequantized) else None
            positions = Positions.starting_at(int(stream.positions[cells].min()))
            tensor = replace(tensor, axes=("position", "width"), quantization=quantization, positions=positions)
            tensors.append(_with_representations(tensor, part, stream, is_indexer=bool(member)))
    return tensors


def _runs(cells: Array, positions: Array, path: Path) -> list[tuple[int, int]]:
    """Return the ranges of cells that put them in order of position."""
    order = np.argsort(positions, kind="stable")
    steps = np.diff(positions[order])
    if (steps != 1).any():
        at = int(positions[order][np.flatnonzero(steps != 1)[0]])
        raise CacheOracleError(
            f"{path} has a gap or a repeat in its cells' positions after {at}, so its rows cannot be lined up with "
            "another cache's. Save it after a plain text prompt."
        )
    pieces = np.split(cells[order], np.flatnonzero(np.diff(cells[order]) != 1) + 1)
    return [(int(piece[0]), int(piece[-1]) + 1) for piece in pieces if piece.size]


def _with_representations(tensor: Tensor, role: str, stream: Stream, is_indexer: bool) -> Tensor:
    """llama.cpp's converter permutes some models' keys. Quantized caches and an indexer's keys may be rotated."""
    blocks = _USUAL_BLOCKS[role] if tensor.quantization or is_indexer else (0,)
    return tensor.with_hints(
        rope_layouts=("same", "paired", "split") if role == "keys" else ("same",),
        hadamard_blocks=blocks if stream.rotations is None else (stream.rotations[role],),
    )


def _source(file: TensorFile, block: Block, cells: int, where: str) -> Source:
    dtype = _PLAIN_TYPES.get(block.type)
    if dtype is None and not block.transposed:
        return _Dequantized(InFile(file, block.offset, UINT8, (cells, block.row_bytes)), block.type, where)
    if dtype is None or block.row_bytes % dtype.size:
        raise _unreadable(where, block.type, block.row_bytes)
    width = block.row_bytes // dtype.size
    if block.transposed:
        return Transposed(InFile(file, block.offset, dtype, (width, cells)), (1, 0))
    return InFile(file, block.offset, dtype, (cells, width))


class _Dequantized(Source):
    """This decodes rows of ggml blocks to float32."""

    def __init__(self, packed: Source, number: int, where: str) -> None:
        import gguf

        cells, row_bytes = packed.shape
        try:
            kind = gguf.GGMLQuantizationType(number)
            self._elements, self._bytes = gguf.GGML_QUANT_SIZES[kind]
            self._decode = partial(gguf.quants.dequantize, qtype=kind)
            self._decode(np.zeros(self._bytes, np.uint8))
        except (ValueError, KeyError, NotImplementedError):
            raise _unreadable(where, number, row_bytes) from None
        if row_bytes % self._bytes:
            raise _unreadable(where, number, row_bytes)
        super().__init__(FLOAT32, (cells, row_bytes // self._bytes * self._elements))
        self._packed = packed
        bits = int(next(char for char in kind.name if char.isdigit()))
        self.quantization = Quantization(bits, self._elements, kind.name.lower())

    def read(self, box: Box) -> Array:
        rows, columns = box
        (first, lead), last = divmod(columns.start, self._elements), -(-columns.stop // self._elements)
        blocks = self._packed.read((rows, slice(first * self._bytes, last * self._bytes)))
        if not blocks.size:
            return np.empty(extent(box), FLOAT32.storage)
        with np.errstate(invalid="ignore", over="ignore"):
            numbers = np.asarray(self._decode(np.ascontiguousarray(blocks)), "<f4")
        return numbers.view(FLOAT32.storage)[:, lead : lead + columns.stop - columns.start]


def _unreadable(where: str, number: int, row_bytes: int) -> CacheOracleError:
    return CacheOracleError(
        f"{where} has ggml type {number} and rows of {row_bytes:,} bytes, which cannot be decoded. "
        "Run llama.cpp with --cache-type-k f16 --cache-type-v f16, or upgrade the gguf package."
    )
