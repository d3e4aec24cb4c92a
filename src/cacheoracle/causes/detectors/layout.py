"""Right values in the wrong places within a tensor."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cacheoracle.align.representation import RopeLayout, alternatives
from cacheoracle.causes import kinds
from cacheoracle.causes import thresholds as th
from cacheoracle.causes.analysis import ErrorAnalysis, onset_of
from cacheoracle.causes.detectors.row_search import nearest_rows
from cacheoracle.causes.pair import TensorPair
from cacheoracle.causes.profile import measure_errors
from cacheoracle.causes.reading import ROW, distance, finite, first_elements, read_numbers, spread_rows
from cacheoracle.causes.replay import Hypothesis, Replay
from cacheoracle.causes.rope.config import rotary_spans
from cacheoracle.causes.stage import StageState
from cacheoracle.causes.views import Heads, Unpadded
from cacheoracle.tensors.bits import values
from cacheoracle.tensors.dtypes import Array
from cacheoracle.tensors.names import KV_AXES
from cacheoracle.tensors.sources import Source
from cacheoracle.tensors.views import Reshaped, RowMapped, Rows, Transposed


class _Layout(NamedTuple):
    kind: str
    undo: Replay
    params: dict[str, Any]
    summary: str
    advice: str
    flag: str | None = None

    def hypothesis(self, first_bad: TensorPair, tested_on: ErrorAnalysis) -> Hypothesis:
        cause = first_bad.cause(self.kind, "exact", self.summary, self.advice, **self.params)
        return Hypothesis(replace(cause, flag=self.flag), tested_on, self.undo, "misplaced")


def misplaced(state: StageState, analysis: ErrorAnalysis) -> Iterator[Hypothesis]:
    for wrong in state.badly_wrong_tensors(analysis):
        for propose in (_head_order, _rope_layout, _other_representation, _axis_order, _stride_ignored, _ring_order):
            yield from (layout.hypothesis(analysis.pair, wrong) for layout in propose(state, wrong))


def rope_layout_at_position_zero(state: StageState, analysis: ErrorAnalysis) -> Iterator[Hypothesis]:
    """Position 0 is not rotated, so it shows the order of the dims even where the rotation is wrong as well."""
    for wrong in state.badly_wrong_tensors(analysis):
        pair, least = wrong.pair, max(th.GROSS, th.WRONG_FIRST_ROW * wrong.noise.limit)
        if pair.positions.of(0) == 0 and pair.width >= th.MATCHED_ELEMENTS and distance(*pair.numbers((0, 1))) > least:
            first = state.analyse(pair.cut(1), wrong.noise)
            layouts = *_rope_layout(state, wrong), *_other_representation(state, wrong)
            yield from (layout.hypothesis(analysis.pair, first) for layout in layouts)


def _head_order(state: StageState, wrong: ErrorAnalysis) -> Iterator[_Layout]:
    batch, heads = wrong.pair.shape[:2]
    if not 1 < batch * heads <= 512:
        return
    native, oracle = (x.reshape(batch * heads, -1) for x in finite(*wrong.pair.numbers(*wrong.pair.sample_rows())))
    order = (np.square(native).sum(1)[:, None] - 2 * native @ oracle.T + np.square(oracle).sum(1)).argmin(1)
    if (order == np.arange(order.size)).all() or not native.any(1).all():
        return

    def undo(pair: TensorPair) -> TensorPair | None:
        return pair.replaced(oracle=Heads(pair.oracle, order)) if pair.shape[:2] == (batch, heads) else None

    what, more = "heads" if batch == 1 else "heads, counted through the batch,", ", ..." if order.size > 16 else ""
    summary = f"The native {what} hold the oracle's heads {', '.join(map(str, order[:16]))}{more}."
    advice = "Check how the K and V projections are split into heads, and in which order shards are joined."
    yield _Layout(kinds.HEAD_ORDER, undo, {"order": order.tolist()}, summary, advice)


def _axis_order(state: StageState, wrong: ErrorAnalysis) -> Iterator[_Layout]:
    whole, stored = state.pairs[wrong.pair.name], wrong.pair.stored
    plain = len(stored.shape) == 4 and stored.position_axis == ROW
    shape, names = (wrong.pair.shape, KV_AXES) if plain else (stored.shape, stored.oracle.axis_names)
    real = [axis for axis, size in enumerate(shape) if size > 1]
    if (wrong.pair.shape != whole.shape and not plain) or len(real) > 4:
        return

    def undo(order: list[int], pair: TensorPair) -> TensorPair | None:
        own = pair.shape if plain else pair.stored.shape
        if len(own) != len(order) or (plain and pair.stored.position_axis != ROW):
            return None
        view = Transposed(Reshaped(pair.native, tuple(own[axis] for axis in order)), np.argsort(order).tolist())
        return pair.replaced(native=view if plain else Reshaped(view, pair.shape))

    for moved in itertools.islice(itertools.permutations(real), 1, None):
        order = [axis for axis in range(len(shape)) if axis not in real] + list(moved)
        if (undone := undo(order, whole)) and distance(_corner(undone.native), _corner(undone.oracle)) <= th.WRONG_AXES:
            axes = [names[axis] for axis in order if names[axis] != "batch" or shape[axis] > 1]
            summary = f"The native memory is in [{', '.join(axes)}] order under the oracle's shape."
            advice = "A transpose was skipped or replaced by a reshape on the way out."
            flag = f"--axes {','.join(axes)}" if whole.role else None
            yield _Layout(kinds.AXIS_ORDER, partial(undo, order), {"axes": axes}, summary, advice, flag)


def _corner(source: Source) -> Array:
    """Rows of a transposed view are scattered all over the file, so a wrong order is dismissed on a few elements."""
    box = tuple(slice(0, min(size, most)) for size, most in zip(source.shape, (1, 2, 4, 8), strict=True))
    return values(np.ascontiguousarray(source.read(box)), source.dtype)


def _stride_ignored(state: StageState, wrong: ErrorAnalysis) -> Iterator[_Layout]:
    """The first head or row is right, and the second begins later in memory than the shape says."""
    whole = state.pairs[wrong.pair.name]
    rows, dims = whole.shape[2:]
    if distance(*(first_elements(side, min(dims, 256)) for side in (whole.native, whole.oracle))) > th.GROSS:
        return

    def undo(slab: int, pitch: int, x: TensorPair) -> TensorPair | None:
        return x.replaced(oracle=Unpadded(x.oracle, x.native, slab, pitch)) if x.shape == whole.shape else None

    for unit, slab, owner, noun, axis in (
        (dims, rows, "head", "rows", "position"),
        (1, dims, "row", "elements", "dim"),
    ):
        if (count := whole.size // unit) == slab:
            continue
        native, oracle = (Reshaped(side, (1, 1, count, unit)) for side in (whole.native, whole.oracle))
        probe = read_numbers(oracle, (slab, slab + min(slab, 1 if unit > 1 else 16)))
        if distance(read_numbers(native, (slab, slab + probe.shape[1])), probe) < th.GROSS:
            continue
        found = nearest_rows(native, probe, slab + 1, count if unit > 1 else count // 8)
        pitches = [pitch for pitch in found if _slabs_match(native, oracle, slab, pitch, wrong.noise.limit)]
        # A buffer longer than the whole tensor shows nothing but its first head and its padding.
        if unit > 1 and not first_elements(Rows(native, ROW, [(slab, count)]), 1 << 16).any():
            pitches.append(count)
        for pitch in pitches:
            summary = f"Each {owner} has {'at least ' if pitch == count else ''}{pitch:,} {noun} in memory, "
            summary += f"of which {slab:,} are live, and the dump read them as if they were contiguous."
            advice = "Copy the live slice out by its strides, or make it contiguous first."
            replay = partial(undo, slab * unit, pitch * unit)
            yield _Layout(kinds.STRIDE_IGNORED, replay, {"stride": pitch, "axis": axis}, summary, advice)


def _slabs_match(native: Source, oracle: Source, slab: int, pitch: int, limit: float) -> bool:
    """Padding matches anything, so the proof must come from the live rows after it."""
    count, unit = native.shape[2:]
    starts = range(0, count, pitch)[:8]
    lengths = [min(slab, count - start, max(4096 // unit, 1)) for start in starts]
    ours = read_numbers(native, *((start, start + length) for start, length in zip(starts, lengths, strict=True)))
    theirs = read_numbers(oracle, *((at * slab, at * slab + length) for at, length in enumerate(lengths)))
    enough = sum(lengths[1:]) * unit >= th.MATCHED_ELEMENTS
    return enough and distance(ours[:, lengths[0] :], theirs[:, lengths[0] :]) <= th.WRONG_ROW * limit


def _ring_order(state: StageState, wrong: ErrorAnalysis) -> Iterator[_Layout]:
    whole, profile = state.pairs[wrong.pair.name], wrong.profile
    rows, clean_rows = whole.rows, wrong.pair.rows
    if not whole.positional or rows < 2:
        return

    def undo(keep: int, cursor: int, pair: TensorPair) -> TensorPair | None:
        in_order = Rows(pair.native, ROW, [(0, keep), (cursor, rows), (keep, cursor)])
        return pair.replaced(native=in_order) if pair.positional and pair.rows == rows else None

    onset = int(profile.rows[onset_of(profile.by_row, max(th.GROSS, wrong.damaged_row))])
    # Equal tokens give equal values, so the first slot that looks wrong may lie a little past the kept ones.
    for keep in dict.fromkeys([onset, max(onset - 1, 0), 0]):
        for cursor in nearest_rows(whole.native, read_numbers(whole.oracle, (keep, keep + 1)), keep + 1, rows, 8):
            # A token too many or too few shifts the rows as a ring does, but leaves wrong ones at the seam.
            seam = spread_rows(clean_rows, 64, [keep, keep + rows - cursor])
            if measure_errors(undo(keep, cursor, whole) or whole, seam).by_row.max() > th.OTHER_DATA:
                continue
            kept = f", after {keep} kept rows" if keep else ""
            summary = f"The native rows are in the slot order of a ring whose oldest row is in slot {cursor}{kept}."
            advice = "Dump the rows oldest first: from the cursor to the end, then the slots before the cursor."
            yield _Layout(
                kinds.RING_ORDER, partial(undo, keep, cursor), {"cursor": cursor, "keep": keep}, summary, advice
            )


def _rope_layout(state: StageState, wrong: ErrorAnalysis) -> Iterator[_Layout]:
    role, dims = wrong.pair.role, wrong.pair.shape[3]
    spans = rotary_spans(dims, state.config, wrong.pair.layer) if wrong.pair.positional else []
    layouts = [RopeLayout(kind, a, b if a or b < dims else None) for a, b in spans for kind in ("paired", "split")]
    native, oracle = (side[:4] for side in finite(*wrong.pair.numbers((0, min(wrong.pair.rows, 8)))))

    def misfit(rows: int, layout: RopeLayout) -> float:
        return float(np.square(native[:, :rows, layout.order(dims)] - oracle[:, :rows]).sum())

    def undo(order: Array, pair: TensorPair) -> TensorPair | None:
        reordered = RowMapped(pair.native, lambda bits: bits.take(order, -1), pair.native.dtype, dims)
        return pair.replaced(native=reordered) if pair.shape[3] == dims and pair.role == role else None

    for layout in dict.fromkeys(min(layouts, key=partial(misfit, rows)) for rows in (8, 1) if layouts):
        ours, theirs = ("side by side", "in two halves")[:: 1 if layout.kind == "paired" else -1]
        summary = f"The native stores its rotary pairs {ours}, and the oracle {theirs}."
        advice = "Attention does not change if the queries are permuted likewise, so this need not be a defect."
        params = {"layout": layout.kind, "dims": (layout.stop or dims) - layout.start}
        flag = f"--rope-layout {layout}" if role == "keys" else None
        yield _Layout(kinds.ROPE_LAYOUT, partial(undo, layout.order(dims)), params, summary, advice, flag)


def _other_representation(state: StageState, wrong: ErrorAnalysis) -> Iterator[_Layout]:
    """Try the representations that the native's format offers, other than the one that was applied."""

    def undo(flag: str, pair: TensorPair) -> TensorPair | None:
        tensor = next((other.tensor for other in alternatives(pair.stored.native) if other.flag == flag), None)
        source = replace(pair.stored, native=tensor).a.data if tensor else None
        return pair.replaced(native=source) if source and source.shape == pair.shape else None

    for offer in alternatives(wrong.pair.stored.native) if wrong.pair.role else ():
        summary = f"The native {wrong.pair.role} match when they are read {offer.representation}."
        advice = "The file does not say which representation it has, so this need not be a defect."
        params = {"representation": str(offer.representation)}
        yield _Layout(kinds.ROPE_LAYOUT, partial(undo, offer.flag), params, summary, advice, offer.flag)
