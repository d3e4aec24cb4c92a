"""Right values in the wrong places within a tensor."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from cacheoracle.align.representation import RopeLayout, alternatives
from cacheoracle.causes.damage import GROSS, Reading, onset_of
from cacheoracle.causes.exhibit import ROW, Exhibit, distance, finite, first_elements, read_numbers
from cacheoracle.causes.findings import Cause
from cacheoracle.causes.replay import Undo, restored, undone_everywhere, witnesses
from cacheoracle.causes.rotary import rotary_spans
from cacheoracle.causes.scene import Finding, Scene, glimpse
from cacheoracle.causes.search import nearest_rows
from cacheoracle.causes.views import Heads, Unpadded
from cacheoracle.tensors.bits import values
from cacheoracle.tensors.dtypes import Array
from cacheoracle.tensors.names import KV_AXES
from cacheoracle.tensors.sources import Source
from cacheoracle.tensors.views import Reshaped, RowMapped, Rows, Transposed

Proposal = tuple[Undo, Cause]
_MOST_HEADS = 512
_UNRELATED = 0.7


def misplaced(scene: Scene, reading: Reading) -> Finding | None:
    for witness in witnesses(scene, reading):
        for propose in (_head_order, _rope_layout, _other_representation, _axis_order, _stride_ignored, _ring_order):
            for undo, cause in propose(scene, witness):
                after = restored(scene, witness, undo) or _first_row_restored(scene, witness, undo, cause)
                # A token too many or too few shifts the rows as a ring does, but leaves wrong ones at the seam.
                if after and not (cause.id == "ring-order" and after.profile.by_row.max() > 0.5):
                    return undone_everywhere(scene, after, undo, replace(cause, **reading.exhibit.place()))
    return None


def _first_row_restored(scene: Scene, witness: Reading, undo: Undo, cause: Cause) -> Reading | None:
    """Position 0 is not rotated, so it shows the order of the dims even where the rotation is wrong as well."""
    subject, limit = witness.exhibit, witness.allowance.limit
    if cause.id != "rope-layout" or subject.first or subject.width < 16 or (undone := undo(subject)) is None:
        return None
    after = scene.read(undone.leading(1), witness.allowance)
    before = distance(*subject.numbers((0, 1)))
    return after if after.error <= limit and before > max(GROSS, 4 * limit) else None


def _head_order(scene: Scene, witness: Reading) -> Iterator[Proposal]:
    subject = witness.exhibit
    batch, heads = subject.shape[:2]
    if not 1 < batch * heads <= _MOST_HEADS:
        return
    a, b = (side.reshape(batch * heads, -1) for side in finite(*subject.numbers(*glimpse(subject))))
    apart = np.square(a).sum(1)[:, None] - 2 * a @ b.T + np.square(b).sum(1)
    order = apart.argmin(1)
    if (order == np.arange(order.size)).all() or not a.any(1).all():
        return
    what = "heads" if batch == 1 else "heads, counted through the batch,"
    listed = ", ".join(map(str, order[:16])) + ", ..." * (order.size > 16)

    def undo(each: Exhibit) -> Exhibit | None:
        return each.replayed(b=Heads(each.b, order)) if each.shape[:2] == (batch, heads) else None

    advice = "Check how the K and V projections are split into heads, and in which order shards are joined."
    summary = f"The native {what} hold the oracle's heads {listed}."
    yield undo, Cause("head-order", "fit", {"order": order.tolist()}, summary=summary, advice=advice)


def _axis_order(scene: Scene, witness: Reading) -> Iterator[Proposal]:
    subject = witness.exhibit
    plain = len(subject.pair.shape) == 4 and subject.pair.position_axis == ROW
    shape, names = (subject.shape, KV_AXES) if plain else (subject.pair.shape, subject.pair.oracle.axis_names)
    real = [axis for axis, size in enumerate(shape) if size > 1]
    if (subject.shape != scene.exhibits[subject.name].shape and not plain) or len(real) > 4:
        return
    for moved in itertools.islice(itertools.permutations(real), 1, None):
        order = [axis for axis in range(len(shape)) if axis not in real] + list(moved)
        memory = [names[axis] for axis in order if names[axis] != "batch" or shape[axis] > 1]

        def undo(each: Exhibit, order: list[int] = order) -> Exhibit | None:
            own = each.shape if plain else each.pair.shape
            if len(own) != len(order) or (plain and each.pair.position_axis != ROW):
                return None
            stored = Reshaped(each.a, tuple(own[axis] for axis in order))
            view = Transposed(stored, np.argsort(order).tolist())
            return each.replayed(a=view if plain else Reshaped(view, each.shape))

        undone = undo(scene.exhibits[subject.name])
        if undone is None or distance(*(_corner(side) for side in (undone.a, undone.b))) > _UNRELATED:
            continue
        cause = Cause(
            "axis-order",
            "fit",
            {"axes": memory},
            summary=f"The native memory is in [{', '.join(memory)}] order under the oracle's shape.",
            advice="A transpose was skipped or replaced by a reshape on the way out.",
            flag=f"--axes {','.join(memory)}" if subject.role else None,
        )
        yield undo, cause


def _corner(source: Source) -> Array:
    """Rows of a transposed view are scattered all over the file, so a wrong order is dismissed on a few elements."""
    box = tuple(slice(0, min(size, most)) for size, most in zip(source.shape, (1, 2, 4, 8), strict=True))
    return values(np.ascontiguousarray(source.read(box)), source.dtype)


def _stride_ignored(scene: Scene, witness: Reading) -> Iterator[Proposal]:
    """The first head or row is right, and the second begins later in memory than the shape says."""
    subject = scene.exhibits[witness.exhibit.name]
    rows, dims = subject.shape[2:]
    lead = min(rows * dims, 256)
    if distance(*(first_elements(side, min(lead, dims)) for side in (subject.a, subject.b))) > GROSS:
        return
    for unit, slab, noun in ((dims, rows, "rows"), (1, dims, "elements")):
        count = subject.size // unit
        if count == slab:
            continue
        a, b = (Reshaped(side, (1, 1, count, unit)) for side in (subject.a, subject.b))
        probe = read_numbers(b, (slab, slab + min(slab, 1 if unit > 1 else 16)))
        if distance(read_numbers(a, (slab, slab + probe.shape[1])), probe) < GROSS:
            continue
        found = nearest_rows(a, probe, slab + 1, count if unit > 1 else count // 8)
        found = [pitch for pitch in found if _slabs_match(a, b, slab, pitch, witness.allowance.limit)]
        # A buffer longer than the whole tensor shows nothing but its first head and its padding.
        for pitch in [*found, *[count] * (unit > 1)]:
            if pitch == count and first_elements(Rows(a, ROW, [(slab, count)]), 1 << 16).any():
                continue

            def undo(each: Exhibit, slab: int = slab * unit, pitch: int = pitch * unit) -> Exhibit | None:
                if each.shape != subject.shape:
                    return None
                return each.replayed(b=Unpadded(each.b, each.a, slab, pitch))

            owner, length = "head" if unit > 1 else "row", f"{'at least ' * (pitch == count)}{pitch:,}"
            cause = Cause(
                "stride-ignored",
                "fit",
                {"stride": pitch, "axis": "position" if unit > 1 else "dim"},
                summary=f"Each {owner} has {length} {noun} in memory, of which {slab:,} are live, "
                "and the dump read them as if they were contiguous.",
                advice="Copy the live slice out by its strides, or make it contiguous first.",
            )
            yield undo, cause


def _slabs_match(a: Source, b: Source, slab: int, pitch: int, limit: float) -> bool:
    """Padding matches anything, so the proof must come from the live rows after it."""
    count, unit = a.shape[2:]
    starts = range(0, count, pitch)[:8]
    lengths = [min(slab, count - start, max(4096 // unit, 1)) for start in starts]
    ours = read_numbers(a, *((start, start + length) for start, length in zip(starts, lengths, strict=True)))
    theirs = read_numbers(b, *((at * slab, at * slab + length) for at, length in enumerate(lengths)))
    first = lengths[0]
    return sum(lengths[1:]) * unit >= 16 and distance(ours[:, first:], theirs[:, first:]) <= 2 * limit


def _ring_order(scene: Scene, witness: Reading) -> Iterator[Proposal]:
    subject, profile = scene.exhibits[witness.exhibit.name], witness.profile
    rows = subject.rows
    if not subject.positional or rows < 2:
        return
    onset = int(profile.rows[onset_of(profile.by_row, max(GROSS, witness.threshold))])
    # Equal tokens give equal values, so the first slot that looks wrong may lie a little past the kept ones.
    for keep in dict.fromkeys([onset, max(onset - 1, 0), 0]):
        probe = read_numbers(subject.b, (keep, keep + 1))
        for cursor in nearest_rows(subject.a, probe, keep + 1, rows, 8):

            def undo(each: Exhibit, keep: int = keep, cursor: int = cursor) -> Exhibit | None:
                in_order = Rows(each.a, ROW, [(0, keep), (cursor, rows), (keep, cursor)])
                return each.replayed(a=in_order) if each.positional and each.rows == rows else None

            kept = f", after {keep} kept rows" if keep else ""
            cause = Cause(
                "ring-order",
                "fit",
                {"cursor": cursor, "keep": keep},
                summary=f"The native rows are in the slot order of a ring whose oldest row is in slot {cursor}{kept}.",
                advice="Dump the rows oldest first: from the cursor to the end, then the slots before the cursor.",
            )
            yield undo, cause


def _rope_layout(scene: Scene, witness: Reading) -> Iterator[Proposal]:
    subject = witness.exhibit
    dims = subject.shape[3]
    if not subject.positional:
        return
    a, b = (side[:4, :8] for side in finite(*subject.numbers((0, min(subject.rows, 8)))))
    layouts = (
        RopeLayout(kind, start, stop if start or stop < dims else None)
        for start, stop in rotary_spans(dims, scene.config, subject.layer)
        for kind in ("paired", "split")
    )
    orders = {layout: layout.order(dims) for layout in layouts}
    if not orders:
        return
    best = (min(orders, key=lambda key: np.square(a[:, :rows, orders[key]] - b[:, :rows]).sum()) for rows in (8, 1))
    for layout in dict.fromkeys(best):

        def undo(each: Exhibit, order: Array = orders[layout]) -> Exhibit | None:
            if each.shape[3] != dims or each.role != subject.role:
                return None
            return each.replayed(a=RowMapped(each.a, lambda bits: bits.take(order, -1), each.a.dtype, dims))

        ours, theirs = ("side by side", "in two halves")[:: 1 if layout.kind == "paired" else -1]
        cause = Cause(
            "rope-layout",
            "fit",
            {"layout": layout.kind, "dims": (layout.stop or dims) - layout.start},
            summary=f"The native stores its rotary pairs {ours}, and the oracle {theirs}.",
            advice="Attention does not change if the queries are permuted likewise, so this need not be a defect.",
            flag=f"--rope-layout {layout}" if subject.role == "keys" else None,
        )
        yield undo, cause


def _other_representation(scene: Scene, witness: Reading) -> Iterator[Proposal]:
    """Those that the native's format offers, beside the one that was applied."""
    subject = witness.exhibit
    for offer in alternatives(subject.pair.native) if subject.role else ():

        def undo(each: Exhibit, flag: str = offer.flag) -> Exhibit | None:
            tensor = next((other.tensor for other in alternatives(each.pair.native) if other.flag == flag), None)
            source = replace(each.pair, native=tensor).a.data if tensor else None
            return each.replayed(a=source) if source and source.shape == each.shape else None

        summary = f"The native {subject.role} match when they are read {offer.representation}."
        advice = "The file does not say which representation it has, so this need not be a defect."
        params = {"representation": str(offer.representation)}
        yield undo, Cause("rope-layout", "fit", params, summary=summary, advice=advice, flag=offer.flag)
