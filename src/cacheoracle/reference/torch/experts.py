"""transformers keeps experts and routers as bare parameters. Here they act as modules, so that they can be edited."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.functional import linear

from cacheoracle.reference.calls import Call
from cacheoracle.reference.torch.arrays import TorchTensor


@dataclass(frozen=True, eq=False)
class Projection:
    """Some output rows of a parameter, which holds one matrix or one for each expert."""

    parameter: TorchTensor
    biases: TorchTensor | None
    rows: slice = field(default_factory=lambda: slice(None))
    transposed: bool = False

    def matrices(self, tensor: TorchTensor) -> TorchTensor:
        return (tensor.mT if self.transposed else tensor)[..., self.rows, :]

    @property
    def bias(self) -> TorchTensor | None:
        return None if self.biases is None else self.biases.data[..., self.rows]

    def __call__(self, x: TorchTensor, chosen: TorchTensor | None = None) -> TorchTensor:
        """With experts, `x` is [batch, token, choice or 1, 1, dim] and `chosen` is [batch, token, choice]."""
        matrices, bias = self.matrices(self.parameter.data), self.bias
        if chosen is None:
            return linear(x, matrices.to(x.dtype), None if bias is None else bias.to(x.dtype))
        x = x.expand(*chosen.shape, *x.shape[-2:])
        result = x.new_empty(*x.shape[:-1], matrices.shape[-2])
        for expert in chosen.unique().tolist():
            routed = chosen == expert
            result[routed] = linear(x[routed], matrices[expert], None if bias is None else bias[expert])
        return result

    def on_linear(self, call: Call) -> TorchTensor:
        """Take the place of a router's product with its own weight, which it may have widened."""
        x, weight, *bias = call.arrays
        is_own = weight.shape == self.parameter.shape and bool(bias) == (self.biases is not None)
        return self(x) if is_own else call()


def projections_of(module: Any) -> dict[str, Projection]:
    """Return the projections of a module of stacked experts, or that of a router. Any other module has none."""
    own = dict(module.named_parameters(recurse=False))
    if "Router" in type(module).__name__ and "weight" in own and own["weight"].ndim == 2:
        return {"weight": Projection(own["weight"], own.get("bias"))}
    first = "gate_up_proj" if getattr(module, "has_gate", False) else "up_proj"
    if not hasattr(module, "is_concatenated") or module.has_post_expert_norm or not {first, "down_proj"} <= set(own):
        return {}
    width = own["down_proj"].shape[1 if module.is_transposed else 2]
    parts = {"up_proj": (first, slice(None)), "down_proj": ("down_proj", slice(None))}
    if module.has_gate:
        halves = slice(width), slice(width, None)
        gate, up = halves if module.is_concatenated else (slice(0, None, 2), slice(1, None, 2))
        parts |= {"gate_proj": (first, gate), "up_proj": (first, up)}
    return {
        name: Projection(own[key], own.get(f"{key}_bias"), rows, module.is_transposed)
        for name, (key, rows) in parts.items()
    }


def run_experts(module: Any, projections: Mapping[str, Projection], *arguments: Any, **options: Any) -> TorchTensor:
    """Compute the module by its projections. Its own code still applies the activation."""
    x, chosen, weights = *arguments, *options.values()
    rows, chosen = x.reshape(1, -1, 1, 1, x.shape[-1]), chosen.reshape(1, -1, chosen.shape[-1])
    if module.has_gate:
        pair = projections["gate_proj"](rows, chosen), projections["up_proj"](rows, chosen)
        fused = torch.cat(pair, -1) if module.is_concatenated else torch.stack(pair, -1).flatten(-2)
        inner = module._apply_gate(fused.flatten(0, -2)).reshape(pair[0].shape)
    else:
        inner = module.act_fn(projections["up_proj"](rows, chosen))
    outputs = projections["down_proj"](inner, chosen)
    return (outputs * weights.reshape(*chosen.shape, 1, 1)).sum(2).to(x.dtype).reshape(x.shape)
