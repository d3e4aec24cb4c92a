"""The engine's tensors as plain rows of numbers, each with the moment at which a run completes it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cacheoracle.align.pair import Pair
from cacheoracle.diagnose.precision import finest, kind_of, narrowest_dtype
from cacheoracle.reference.editing.editor import Editor
from cacheoracle.reference.editing.run import Place
from cacheoracle.reference.editing.structure import Moment
from cacheoracle.tensors.bits import round_to, values
from cacheoracle.tensors.dtypes import FLOAT32, Array, DType, find_dtype
from cacheoracle.tensors.dump import Tensor
from cacheoracle.tensors.hints import Quantization
from cacheoracle.tensors.names import STAGES, TensorKey
from cacheoracle.tensors.sources import boxes

NOT_FINITE = 1e9  # stands for a NaN or an infinity, so that one matches another and nothing else
_COLUMNS, _WORST_COLUMNS = 2048, 64  # of the logits; they have no more free values than the hidden state has


@dataclass(frozen=True, eq=False)
class Observation:
    name: str
    moment: Moment
    as_dumped: Array  # [row, channel]
    axis: int | None  # of the positions, in the whole tensor
    positions: Array  # of each row; -1 where the tensor has none
    precision: DType  # the narrowest dtype that holds the values of its kind
    from_end: Array | None = None  # each row's index in the reference's tensor, counted from its end
    quantization: Quantization | None = None
    width: int = 1  # of the last axis
    columns: Array | None = None  # of the logits, where only some are kept
    normalized: bool = False  # the rows are log-probabilities, so a constant in a row says nothing

    @property
    def place(self) -> Place:
        return self.moment.stage, self.name

    @property
    def stage(self) -> str:
        return STAGES[self.moment.stage]

    @property
    def label(self) -> str:
        return f"{self.stage} {self.name}" if self.moment.stage else self.name

    @property
    def shows_start(self) -> bool:
        """Whether its rows can tell a fault that starts late from one that is there all along."""
        return self.axis is not None and len(self.as_dumped) > 1

    @cached_property
    def native(self) -> Array:
        """The rows as they are compared, with one finite number in place of each NaN and infinity."""
        return finite(self.as_dumped)

    def rows(self, arrays: Mapping[Place, Array], stored: bool = False) -> Array:
        """Return the same rows of a run of the reference. With `stored`, they are rounded as the engine's were."""
        array = arrays[self.place]
        if self.axis is not None and self.from_end is not None and array.shape[self.axis] + self.from_end[0]:
            array = array.take(self.from_end, self.axis)
        elif self.axis is not None:
            array = array[(slice(None),) * self.axis + (slice(len(self.positions)),)]
        if self.normalized:
            array = array + np.median(self.native - array.reshape(self.native.shape), -1, keepdims=True)
        return finite(_as_rows(self.stored(array) if stored else array, self.axis).reshape(self.native.shape))

    def as_array(self, rows: Array, shape: tuple[int, ...]) -> Array:
        """Undo `rows`: return an array of the reference's shape with these rows, and zeros in the others."""
        rows = rows - rows.mean(-1, keepdims=True) if self.normalized else rows
        if self.axis is None or self.from_end is None:
            return rows.reshape(shape)
        array = np.zeros(shape, np.float32)
        by_position = np.moveaxis(array, self.axis, 0)
        by_position[self.from_end] = rows.reshape(len(rows), *by_position.shape[1:])
        return array

    def stored(self, array: Array) -> Array:
        """Return the numbers as the engine's way of storing this tensor would round them."""
        coded = find_dtype(self.quantization.decoded_from or "") if self.quantization else None
        if coded and coded.is_float:  # fp8 with a scale, which keeps the values out of its subnormals
            scale = np.float32(np.abs(array).max() / 200 or 1)
            return np.asarray(values(round_to(array / scale, coded), coded) * scale)
        if self.quantization and self.precision.size > 1:
            size = self.quantization.group_size if self.width % (self.quantization.group_size or 1) == 0 else 0
            groups = array.reshape(-1, size or self.width)
            low, high = groups.min(-1, keepdims=True), groups.max(-1, keepdims=True)
            if self.quantization.decoded_from:  # ggml's blocks are symmetric around zero
                low = -(high := np.maximum(high, -low))
            spacing = np.maximum((high - low) / (2**self.quantization.bits - 1), 1e-30)
            return np.asarray(np.rint((groups - low) / spacing) * spacing + low).reshape(array.shape)
        return values(round_to(array, self.precision), self.precision)


def layer_ends(observations: Iterable[Observation], after: Moment) -> list[Moment]:
    """Return the moment of each layer's last tensor, where that is after this one."""
    ends = {each.moment[:2]: each.moment for each in sorted(observations, key=lambda each: each.moment)}
    return [end for end in ends.values() if end > after]


def observe(pairs: Sequence[Pair], editor: Editor, normalized: bool, with_probes: bool) -> list[Observation]:
    """Return the float tensors of the pairs in order of computation. A quantized cache is decoded."""
    by_name = {(pair.stage, pair.name): pair for pair in pairs if pair.has_bytes and pair.a.size}
    columns = _columns([pair for pair in by_name.values() if pair.name == "logits"])
    found, shown = [], dict[str, list[DType | None]]()
    for (stage, name), pair in by_name.items():
        key, at = TensorKey.of(name), STAGES.index(stage or STAGES[0])
        moment = editor.moment_of((at, name), is_probe=pair.oracle.group is None)
        parts = [by_name.get((stage, f"{name.removesuffix('.codes')}.{part}")) for part in ("scales", "biases")]
        if moment is None or not (
            all(parts) if key.component == "codes" else pair.a.dtype.is_float and not key.component
        ):
            continue
        kept = columns if name == "logits" else None
        numbers = grid = values_of(pair.a, kept)
        if key.component:
            name, (grid, biases) = name.removesuffix(".codes"), (part.a.values() for part in parts if part)
            numbers = (numbers.reshape(*grid.shape, -1) * grid[..., None] + biases[..., None]).reshape(numbers.shape)
        axis, rows = pair.position_axis, _as_rows(numbers, pair.position_axis)
        counted = np.arange(len(rows))
        positions = np.full(len(rows), -1) if axis is None else pair.positions.of_rows(counted)
        from_end = None if axis is None else counted + pair.start - pair.oracle.shape[axis]
        facts = pair.quantization, numbers.shape[-1], kept, normalized and name == "logits"
        found.append(Observation(name, moment, rows, axis, positions, FLOAT32, from_end, *facts))
        shown.setdefault(kind_of(name), []).append(narrowest_dtype(grid))
    found = [replace(each, precision=finest(shown[kind_of(each.name)]) or FLOAT32) for each in found]
    # Probes come in order of execution, which is finer than their moments.
    return sorted(found, key=lambda each: each.moment[: 2 if with_probes else 3])


def _columns(logits: Sequence[Pair]) -> Array | None:
    """Return which columns of a large vocabulary are kept: evenly spread ones, and those that are furthest off."""
    if not logits or (width := logits[0].shape[-1]) <= _COLUMNS:
        return None
    worst = np.zeros(width, np.float32)
    for pair in logits:
        for box in boxes(pair.shape):
            a, b = map(finite, pair.values(box))
            worst[box[-1]] = np.maximum(worst[box[-1]], np.abs(a - b).reshape(-1, a.shape[-1]).max(0))
    return np.union1d(
        np.linspace(0, width - 1, _COLUMNS - _WORST_COLUMNS).astype(int), np.argsort(-worst)[:_WORST_COLUMNS]
    )


def values_of(tensor: Tensor, columns: Array | None) -> Array:
    if columns is None:
        return tensor.values().astype(np.float32)
    found = np.empty((*tensor.shape[:-1], len(columns)), np.float32)
    for box in boxes(tensor.shape):
        inside = (columns >= box[-1].start) & (columns < box[-1].stop)
        found[box[:-1]][..., inside] = values(tensor.data.read(box)[..., columns[inside] - box[-1].start], tensor.dtype)
    return found


def _as_rows(array: Array, axis: int | None) -> Array:
    if axis is None:
        return array.reshape(-1, array.shape[-1] if array.ndim else 1)
    return np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1)


def finite(rows: Array) -> Array:
    sizes = np.abs(rows)
    return rows if sizes.max() < NOT_FINITE else np.where(sizes < NOT_FINITE, rows, np.float32(NOT_FINITE))
