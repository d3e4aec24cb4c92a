"""Probe a PyTorch model. RoPE, attention and routers are functions there, and get the names that they have in MLX."""

from dataclasses import replace
from typing import Any

import torch

from cacheoracle.reference.calls import Call, is_float
from cacheoracle.reference.probes import ATTENTION, Probes
from cacheoracle.reference.torch.arrays import TorchTensor


class TorchProbes(Probes):
    def on_function(self, name: str, call: Call) -> Any:
        return {"rope": self._on_rope, "sdpa": self._on_attention, "select": self._on_selection}[name](call)

    def _on_rope(self, call: Call) -> Any:
        """Record one call on the queries and the keys as two calls."""
        result = call()
        if self._stack and not self._paused:
            parent = self._stack[-1]
            for before, after in zip(call.arrays, result if isinstance(result, tuple) else [result], strict=False):
                frame = self._frame(call, parent.layer, f"{parent.site}.rope")
                self._record(frame, ".input", before, only_if_new=not self.every_input)
                self._record(frame, "", after)
        return result

    def _on_attention(self, call: Call) -> Any:
        result = call()
        if self._stack and not self._paused:
            frame = self._frame(call, self._stack[-1].layer, f"{self.site}.sdpa")
            self._record(frame, ".input", call.arrays[0], only_if_new=not self.every_input)
            self._record(frame, "", result[0].transpose(1, 2))
        return result

    def _on_selection(self, call: Call) -> Any:
        result = call()
        if self._stack and call.arrays and not ATTENTION.search(self.site):
            self._selection = call.arrays[0].clone(), result.indices
        return result

    def _run_module(self, call: Call, layer: str, site: str) -> Any:
        if isinstance(call.target, torch.nn.Dropout | torch.nn.Identity) and site != layer:
            return call()
        chosen = _choice_given_to(call) if site != layer else None
        if chosen is not None:
            self._record_route(call, layer, chosen)
            with self._pausing():  # inside, the tokens are grouped by expert
                result = call()
            self._record(self._frame(call, layer, site), "", self._by_position(result))
            return result
        results = []

        def first_output(*arguments: Any, **options: Any) -> Any:
            """Keep attention weights and other extras out of the trace."""
            results.append(call())
            return results[0][:1] if isinstance(results[0], tuple) else results[0]

        self._probed(replace(call, function=first_output), layer, site)
        return results[0]

    def _record(
        self, frame: Any, part: str, array: TorchTensor, only_if_new: bool = False, last_axis: str = "dim"
    ) -> None:
        if array.ndim == 2 and array.shape != self._rows:  # a block of experts flattens the batch and the positions
            if only_if_new and any(seen.data_ptr() == array.data_ptr() for seen, _ in self._seen.values()):
                return
            array = self._by_position(array)
        super()._record(frame, part, array, only_if_new, last_axis)

    def _record_route(self, call: Call, layer: str, chosen: TorchTensor) -> None:
        frame, experts = self._frame(call, layer, f"{layer}.router"), _ascending(chosen)
        if self._selection and torch.equal(_ascending(self._selection[1]), experts):
            self._record(frame, ".scores", self._selection[0], last_axis="expert")
        else:
            self._note_unread_scores()
        self._record(frame, ".experts", experts.to(torch.int32), last_axis="choice")
        self._selection = None


def _choice_given_to(call: Call) -> TorchTensor | None:
    """Return the indices of the chosen experts, if this call goes to a module that holds stacked experts."""
    indices = [array for array in call.arrays[1:] if not is_float(array) and array.ndim == 2]
    stacked = any(weight.ndim == 3 for weight in call.target.parameters(recurse=False))
    return indices[0] if indices and stacked and "expert" in type(call.target).__name__.lower() else None


def _ascending(indices: TorchTensor) -> TorchTensor:
    return indices.reshape(-1, indices.shape[-1]).sort(-1).values
