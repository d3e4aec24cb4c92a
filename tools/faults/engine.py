"""A prefill in NumPy. Its kernels and dtypes vary as those of real engines do, and faults change its steps."""

from collections.abc import Callable
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

DTYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
KERNELS = ("eager", "fused", "tiled")


@dataclass(frozen=True)
class Engine:
    """`eager` rounds after each operation, `fused` only its cache, `tiled` sums in pieces and rounds more."""

    dtype: str
    kernels: str = "eager"
    # By step: a function of the layer and the step's correct result, which returns what the engine has instead.
    faults: dict[str, Callable] = field(default_factory=dict)

    def prefill(self, model, tokens):
        """The cache, as {name: [1, head, position, dim]}."""
        tokens = self._step("tokens", 0, tokens)
        x, cache = self._round(model.embeddings[tokens]), {}
        for index, layer in enumerate(model.layers):
            normed = self._norm(x, layer["norm1"], index)
            q, k, v = (self._heads(normed, layer, name, model.head_dim) for name in "qkv")
            rope = self._step("rope", index, model.rope)
            positions = self._step("positions", index, np.arange(len(tokens)))
            q, k = (self._rotate(each, rope, positions, index) for each in (q, k))
            k, v = (self._step("store", index, each).astype(DTYPES[self.dtype]) for each in (k, v))
            cache[f"layers.{index}.keys"], cache[f"layers.{index}.values"] = k[None], v[None]
            if index + 1 < len(model.layers):
                mixed = self._attend(q, k.astype(np.float32), v.astype(np.float32), index)
                x = self._round(x + self._product(mixed, layer["o"]))
                x = self._round(x + self._step("mlp", index, self._mlp(x, layer, index)))
        return cache

    def _step(self, name, layer, correct):
        return self.faults[name](layer, correct) if name in self.faults else correct

    def _round(self, x):
        x = x.astype(np.float32)
        return x if self.kernels == "fused" else x.astype(DTYPES[self.dtype]).astype(np.float32)

    def _product(self, x, weight):
        if self.kernels == "eager":
            return self._round(x @ weight)
        step = len(weight) // (2 if self.kernels == "fused" else 4)
        return self._round(sum(x[:, at : at + step] @ weight[at : at + step] for at in range(0, len(weight), step)))

    def _norm(self, x, weight, index):
        inverse = 1 / np.sqrt(np.mean(x * x, -1, keepdims=True) + np.float32(self._step("epsilon", index, 1e-5)))
        return self._round(x * (inverse * weight) if self.kernels == "tiled" else self._round(x * inverse) * weight)

    def _heads(self, x, layer, name, head_dim):
        flat = self._round(self._product(x, layer[name]) + layer.get(f"{name}_bias", 0))
        return flat.reshape(len(x), -1, head_dim).transpose(1, 0, 2)

    def _rotate(self, x, rope, positions, index):
        if rope is None:
            return x
        frequencies, factor = rope.table()
        wide = np.float64 if self.kernels == "fused" else np.float32
        angles = self._step("angles", index, positions.astype(wide)[:, None] * frequencies.astype(wide))
        cos, sin = (factor * np.cos(angles)).astype(np.float32), (factor * np.sin(angles)).astype(np.float32)
        if self.kernels == "tiled":
            cos, sin = self._round(cos), self._round(sin)
        half = rope.dims // 2
        first, second = (np.s_[0 : 2 * half : 2], np.s_[1 : 2 * half : 2])
        if not rope.neighbours:
            first, second = np.s_[:half], np.s_[half : 2 * half]
        turned = x.copy()
        turned[..., first] = x[..., first] * cos - x[..., second] * sin
        turned[..., second] = x[..., first] * sin + x[..., second] * cos
        return self._round(turned)

    def _attend(self, q, k, v, index):
        heads, length, head_dim = q.shape
        owner = self._step("groups", index, np.arange(heads) // (heads // len(k)))
        scores = q @ k[owner].transpose(0, 2, 1) * np.float32(self._step("score scale", index, head_dim**-0.5))
        scores = np.where(self._step("mask", index, np.tri(length, dtype=bool)), scores, -np.inf)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        if self.kernels == "tiled":
            mixed = self._round(weights) @ v[owner] / weights.sum(-1, keepdims=True)
        else:
            mixed = weights / weights.sum(-1, keepdims=True) @ v[owner]
        return self._round(mixed).transpose(1, 0, 2).reshape(length, -1)

    def _mlp(self, x, layer, index):
        normed = self._norm(x, layer["norm2"], index)
        gate = self._product(normed, layer["gate"])
        active = self._round(gate * (0.5 + 0.5 * np.tanh(self._step("sigmoid input", index, gate) / 2)))
        return self._product(self._round(active * self._product(normed, layer["up"])), layer["down"])
