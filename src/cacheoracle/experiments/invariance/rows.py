"""Cutting two runs to the rows that are meant to agree."""

from dataclasses import replace

from cacheoracle.tensors.dump import Dump, Tensor
from cacheoracle.tensors.positions import Positions
from cacheoracle.tensors.views import Rows

# These say where the rows lie in a buffer, which follows from the sizes of the forwards. The rows are put in order.
_PLACEMENT = ("cursor", "start_position")
_WINDOWS = ("max_size", "chunk_size")


def in_common_windows(native: Dump, oracle: Dump) -> tuple[Dump, Dump]:
    """A ring holds more than its window after a long forward. The surplus that only one run has is left out."""
    return _cut_like(native, oracle), _cut_like(oracle, native)


def without_last(dump: Dump, count: int) -> Dump:
    """Drop the last positions, and all that sums over positions, such as recurrent state and offsets."""
    tensors = [
        tensor.viewed(Rows(tensor.data, axis, [(0, tensor.shape[axis] - count)]))
        for tensor in dump.tensors
        if (axis := tensor.position_axis) is not None and tensor.shape[axis] > count
    ]
    return replace(dump, tensors=tensors, state={}, tokens=dump.tokens and dump.tokens[: len(dump.tokens) - count])


def _cut_like(dump: Dump, other: Dump) -> Dump:
    twins = {(tensor.stage, tensor.name): tensor for tensor in other.tensors}
    tensors = [_cut(tensor, twins.get((tensor.stage, tensor.name), tensor), dump) for tensor in dump.tensors]
    state = {
        stage: {name: value for name, value in entries.items() if name.rpartition(".")[2] not in _PLACEMENT}
        for stage, entries in dump.state.items()
    }
    return replace(dump, tensors=tensors, state=state)


def _cut(tensor: Tensor, twin: Tensor, dump: Dump) -> Tensor:
    axis, state, entry = tensor.position_axis, dump.state.get(tensor.stage, {}), tensor.name.rpartition(".")[0]
    window = next((state[key] for name in _WINDOWS if (key := f"{entry}.{name}") in state), None)
    if axis is None or not isinstance(window, int) or tensor.source is None or len(twin.shape) != len(tensor.shape):
        return tensor
    rows = tensor.shape[axis]
    surplus = rows - max(twin.shape[axis], window)  # never into the window: a ring that lost rows must show
    if surplus <= 0:
        return tensor
    kept = state.get(f"{entry}.keep")
    keep = kept if isinstance(kept, int) else 0
    positions = Positions.starting_at(tensor.positions.of(keep + surplus), keep)
    return tensor.viewed(Rows(tensor.data, axis, [(0, keep), (keep + surplus, rows)]), positions=positions)
