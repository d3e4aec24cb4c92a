"""The NumPy port as `diff` meets it: a prefill whose kernels and dtypes vary as those of real engines do."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from port import engine as port
from port import model as port_model

DTYPES = {name: port_model.DTYPES[name] for name in ("float32", "float16", "bfloat16")}
KERNELS = {
    "eager": {},
    "fused": {"rounds_steps": False, "pieces": 2},
    "tiled": {"rounds_before_gain": False, "pieces": 4, "tiled": True},
}


class Forward(port.Engine):
    """The port runs the weights as they are, and takes its rotation from the model's `Rope`."""

    def weight(self, module):
        return self.stored(module)

    def rotation(self, role):
        rope = self.at("rope", self.model.rope)
        rates, factor = rope.table()
        dims = np.arange(rope.dims // 2 * 2)
        return rates, dims.reshape(-1, 2).T if rope.neighbours else dims.reshape(2, -1), factor


@dataclass(frozen=True)
class Engine:
    """`eager` rounds after each operation, `fused` only its cache, `tiled` sums in pieces and rounds more."""

    dtype: str
    kernels: str = "eager"
    # By site of the port: a function of the layer and the correct value, which returns what the engine has instead.
    faults: dict[str, Callable] = field(default_factory=dict)
    forward: type[Forward] = Forward

    def prefill(self, model, tokens):
        """Return the cache, as {name: [1, head, position, dim]}."""
        changes = {site: lambda x, at, fault=fault: fault(at.layer, x) for site, fault in self.faults.items()}
        style = port.Style(self.dtype, rounds_scores=False, **KERNELS[self.kernels])
        forward = self.forward(model, style, [port.Plant("faults", changes)])
        forward.trunk(forward.at("tokens", tokens))
        return {
            f"layers.{layer}.{role}": cache[layer][None].astype(DTYPES[self.dtype])
            for layer in forward.keys
            for role, cache in (("keys", forward.keys), ("values", forward.values))
        }
