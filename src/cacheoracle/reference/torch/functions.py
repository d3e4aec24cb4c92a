"""Read the calls of RoPE, attention and top-k in a PyTorch model as operations that can be edited."""

import itertools
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from cacheoracle.reference.backend import is_array
from cacheoracle.reference.calls import Call, Listener, is_float
from cacheoracle.reference.editing.adapter import Interceptor
from cacheoracle.reference.editing.operations import Attention, Rope, Selection, causal_mask, split_mask, window_of
from cacheoracle.reference.torch.arrays import TorchTensor, from_numbers, to_numbers
from cacheoracle.tensors.dtypes import Array


@dataclass(frozen=True)
class RotaryOrder:
    """How one function orders what it takes and gives. `Rope` has the positions next to last, and moves no dim."""

    position_axis: int
    interleaved: bool
    splits_pairs: bool  # it takes neighbouring pairs, and gives them as two halves

    def rope(self, x: TorchTensor, angles: Rope) -> Rope:
        return replace(angles, x=to_numbers(x.transpose(self.position_axis, -2)), interleaved=self.interleaved)

    def as_rope_gives(self, output: TorchTensor) -> TorchTensor:
        output = output.transpose(self.position_axis, -2)
        return output.unflatten(-1, (2, -1)).mT.flatten(-2) if self.splits_pairs else output

    def as_model_gives(self, output: TorchTensor) -> TorchTensor:
        output = output.unflatten(-1, (-1, 2)).mT.flatten(-2) if self.splits_pairs else output
        return output.transpose(self.position_axis, -2)


_LAYOUTS = [
    RotaryOrder(axis, *pairing)
    for axis, pairing in itertools.product((-2, 1), ((False, False), (True, False), (True, True)))
]


class TorchOperations(Listener):
    def __init__(self, interceptor: Interceptor, layouts: dict[Any, RotaryOrder], on_module: Any) -> None:
        self._interceptor, self._layouts, self._on_module = interceptor, layouts, on_module
        # By the address of a table of cosines or sines. Holding the table keeps its address from being reused.
        self._angles: dict[int, tuple[Rope, TorchTensor]] = {}

    def on_module(self, call: Call) -> Any:
        return self._on_rotary_module(call) if "Rotary" in type(call.target).__name__ else self._on_module(call)

    def on_function(self, name: str, call: Call) -> Any:
        edited = {"rope": self._on_rope, "sdpa": self._on_attention, "select": self._on_topk}[name]
        return self._interceptor.on_function(name, replace(call, function=lambda *_, **__: edited(call)))

    def _on_rotary_module(self, call: Call) -> Any:
        """Note the frequencies behind the tables that this module gives. The tables themselves may be rounded."""
        module, result = call.target, call()
        kinds = [f"{each}_" for each in (*call.arguments, *call.options.values()) if isinstance(each, str)]
        prefix = next((each for each in (*kinds, "") if hasattr(module, f"{each}inv_freq")), None)
        positions = next((each for each in call.arrays if not is_float(each)), None)
        if prefix is not None and positions is not None:
            frequencies = to_numbers(getattr(module, f"{prefix}inv_freq")).astype(np.float64)
            first_row = to_numbers(positions.reshape(-1, positions.shape[-1])[0])
            gain = float(getattr(module, f"{prefix}attention_scaling", 1.0))
            angles = Rope(np.empty(0), frequencies, first_row, False, gain)
            for table in result if isinstance(result, tuple) else [result]:
                self._angles[_address(table)] = angles, table
        return result

    def _on_rope(self, call: Call) -> Any:
        """One call on the queries and the keys is two operations."""
        angles = next((self._angles[at][0] for at in map(_address, call.arrays) if at in self._angles), None)
        result = call()
        outputs = list(result) if isinstance(result, tuple) else [result]
        if angles is None or (layout := self._layout(call, angles, outputs[0])) is None:
            return result
        for at, (x, output) in enumerate(zip(call.arrays, outputs, strict=False)):
            build, original = partial(layout.rope, x, angles), partial(layout.as_rope_gives, output)
            rotated = self._interceptor.on_operation(Rope, "rope", build, original, partial(from_numbers, like=output))
            outputs[at] = layout.as_model_gives(rotated)
        return tuple(outputs) if isinstance(result, tuple) else outputs[0]

    def _layout(self, call: Call, angles: Rope, output: TorchTensor) -> RotaryOrder | None:
        """Return the layout that comes nearest to the function's output. The survey tests whether it is right."""
        x = call.arrays[0]

        def distance(layout: RotaryOrder) -> float:
            return float(np.linalg.norm(layout.rope(x, angles).run() - to_numbers(layout.as_rope_gives(output))))

        key = call.target, tuple(x.shape)
        if key not in self._layouts:
            fitting = [each for each in _LAYOUTS if x.shape[each.position_axis] == len(angles.positions)]
            if not fitting or x.shape != output.shape or x.shape[-1] % 2 or angles.dims > x.shape[-1]:
                return None
            self._layouts[key] = min(fitting, key=distance)
        return self._layouts[key]

    def _on_attention(self, call: Call) -> Any:
        """transformers' functions give [batch, position, head, dim], and the weights, which no layer needs."""
        build = partial(_attention, *call.arguments, **call.options)
        convert = partial(from_numbers, like=call.arrays[0])
        output = self._interceptor.on_operation(
            Attention, "attention", build, lambda: call()[0].transpose(1, 2), convert
        )
        return output.transpose(1, 2).contiguous(), None

    def _on_topk(self, call: Call) -> Any:
        given = dict(zip(("input", "k", "dim", "largest"), call.arguments, strict=False)) | dict(call.options)
        scores, count, axis, largest = given["input"], given["k"], given.get("dim", -1), given.get("largest", True)
        rows = scores.movedim(axis, -1)
        cut = rows.shape[-1] - count if largest else count

        def convert(order: Array) -> TorchTensor:
            chosen = (order[:, ::-1] if largest else order)[:, :count].reshape(*rows.shape[:-1], count)
            return torch.from_numpy(chosen.astype(np.int64)).to(scores.device).movedim(-1, axis)

        def build() -> Selection:
            return Selection(to_numbers(rows).reshape(-1, rows.shape[-1]), cut)

        indices = self._interceptor.on_operation(Selection, "select", build, lambda: call().indices, convert)
        return torch.return_types.topk((scores.gather(axis, indices), indices))


def _attention(
    module: Any, query: TorchTensor, key: TorchTensor, value: TorchTensor, attention_mask: Any = None, **options: Any
) -> Attention:
    rows, keys, bias = query.shape[-2], key.shape[-2], None
    if not is_array(attention_mask):  # the kernel makes the mask itself, or has it in a form of its own
        visible = causal_mask(rows, keys, options.get("sliding_window"))
    else:
        visible, bias = split_mask(to_numbers(attention_mask[..., :keys]))
    if (added := options.get("position_bias")) is not None:
        bias = to_numbers(added) + (0 if bias is None else bias)
    scale, sinks = options.get("scaling"), options.get("s_aux")
    return Attention(
        to_numbers(query),
        to_numbers(key),
        to_numbers(value),
        query.shape[-1] ** -0.5 if scale is None else float(scale),
        visible,
        bias if bias is not None and bias.any() else None,
        options.get("softcap"),
        None if sinks is None else to_numbers(sinks),
        window=window_of(visible),
    )


def _address(tensor: TorchTensor) -> int:
    return int(tensor.untyped_storage().data_ptr())
