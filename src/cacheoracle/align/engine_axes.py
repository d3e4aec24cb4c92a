"""Shapes the tensors of a format that gives only the width of each row, such as llama.cpp's."""

from dataclasses import dataclass, field

from cacheoracle.align.layer_groups import window_of
from cacheoracle.align.representation import sample_error
from cacheoracle.tensors.dump import Dump, Tensor
from cacheoracle.tensors.names import KV_AXES
from cacheoracle.tensors.positions import Positions
from cacheoracle.tensors.views import Rows, SplitHeads, Transposed


@dataclass
class EngineAxes:
    native: Dump
    oracle: Dump
    notes: list[str]
    swaps: dict[str, bool] = field(default_factory=dict)  # for each kind of recurrent state

    def fit(self, native: Tensor, oracle: Tensor) -> tuple[Tensor, Tensor]:
        if native.hints.layer_group is not None and oracle.hints.layer_group is None:
            return self._shaped(native, oracle, self.oracle)
        if oracle.hints.layer_group is not None and native.hints.layer_group is None:
            oracle, native = self._shaped(oracle, native, self.native)
        return native, oracle

    def _shaped(self, tensor: Tensor, other: Tensor, other_dump: Dump) -> tuple[Tensor, Tensor]:
        if tensor.role is None:
            return self._recurrent(tensor, other), other
        if other.axis_names not in (KV_AXES, KV_AXES[1:]) or other.shape[-3] * other.shape[-1] != tensor.shape[-1]:
            return tensor, other
        heads = SplitHeads(tensor.data, other.shape[-3], batched=len(other.shape) == len(KV_AXES))
        return self._common_window(tensor.viewed(heads, axes=other.axis_names), other, other_dump)

    def _common_window(self, tensor: Tensor, other: Tensor, other_dump: Dump) -> tuple[Tensor, Tensor]:
        """Each engine keeps its own number of rows from before a sliding window. They are no part of the state."""
        window = window_of(other_dump, tensor.layer or 0, from_config=bool(tensor.hints.layer_group))
        count, end = min(tensor.shape[-2], other.shape[-2]), tensor.positions.of(tensor.shape[-2])
        state = other_dump.state.get(other.stage, {})
        offset = state.get(f"layers.{tensor.layer}.offset", state.get("offset"))
        other_end = offset if type(offset) is int else len(other_dump.tokens or ()) or end
        if window is None or count < window or tensor.shape == other.shape or other_end != end:
            return tensor, other
        self.notes.append(f"In sliding-window layers, the last {count} rows, which both sides hold, were compared.")
        return _last_rows(tensor, count, end), _last_rows(other, count, end)

    def _recurrent(self, tensor: Tensor, other: Tensor) -> Tensor:
        if other.size != tensor.size or len(other.shape) < 2:
            return tensor
        part, (*leading, rows, columns) = str(tensor.hints.spelling).rpartition(".")[2], other.shape
        swapped = tensor.reshaped((*leading, columns, rows))
        order = (*range(len(leading)), len(leading) + 1, len(leading))
        views = {False: tensor.reshaped(other.shape), True: swapped.viewed(Transposed(swapped.data, order))}
        if part not in self.swaps:
            usual = part == "conv"  # llama.cpp's is [channel, tap], and mlx-lm's is [tap, channel]
            self.swaps[part] = min((usual, not usual), key=lambda swap: sample_error(views[swap], other))
            how = "with the last two axes swapped" if self.swaps[part] else "as stored"
            engine = tensor.hints.engine
            self.notes.append(f"{engine}'s recurrent {part} was read {how}, which fits layer {tensor.layer} best.")
        return views[self.swaps[part]]


def _last_rows(tensor: Tensor, count: int, end: int) -> Tensor:
    rows = tensor.shape[-2]
    if rows == count:
        return tensor
    tensor = tensor.checked()
    last = Rows(tensor.data, len(tensor.shape) - 2, [(rows - count, rows)])
    return tensor.viewed(last, positions=Positions.starting_at(end - count))
