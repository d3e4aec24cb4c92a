"""Shapes the tensors of a format that gives only the width of each row, such as llama.cpp's."""

from dataclasses import dataclass, field

from cacheoracle.align.representation import sample_error
from cacheoracle.tensors.dump import Tensor
from cacheoracle.tensors.names import KV_AXES
from cacheoracle.tensors.views import SplitHeads, Transposed


@dataclass
class EngineAxes:
    notes: list[str]
    swaps: dict[str, bool] = field(default_factory=dict)  # for each kind of recurrent state

    def fit(self, native: Tensor, oracle: Tensor) -> tuple[Tensor, Tensor]:
        return self._shaped(native, oracle), self._shaped(oracle, native)

    def _shaped(self, tensor: Tensor, other: Tensor) -> Tensor:
        if tensor.hints.layer_group is None or other.hints.layer_group is not None:
            return tensor
        if tensor.role is None:
            return self._recurrent(tensor, other)
        if other.axis_names not in (KV_AXES, KV_AXES[1:]) or other.shape[-3] * other.shape[-1] != tensor.shape[-1]:
            return tensor
        heads = SplitHeads(tensor.data, other.shape[-3], batched=len(other.shape) == len(KV_AXES))
        return tensor.viewed(heads, axes=other.axis_names)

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
