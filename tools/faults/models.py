"""Small Llama-like models with seeded weights, and SmolLM2 with its real ones."""

import math
from dataclasses import dataclass, field, replace
from functools import cache, cached_property

import ml_dtypes
import numpy as np
from port.model import Architecture
from port.trials import RealModel

TEXT = (
    "The lighthouse keeper climbed the stairs each evening, trimmed the wick, and wrote the weather in his book. "
    "Ships passed far out, and none of them knew his name. In 1911 a storm took the roof; he kept the lamp lit anyway. "
    "def mean(values):\n    return sum(values) / len(values)\n\nprint(mean([3, 5, 8, 13]))\n"
    "Water boils at 100 degrees at sea level, but on a high mountain it boils sooner, so rice takes longer to cook. "
    "Q: Which planet is closest to the sun? A: Mercury, although Venus is hotter because of its thick atmosphere."
)


@dataclass(frozen=True)
class Rope:
    dims: int
    base: float
    neighbours: bool = False  # rotates dims 2i and 2i+1 together, not the two halves
    scaling: dict | None = None
    scale: float = 1.0

    def table(self):
        """The frequencies, and the factor on the rotated dims."""
        plain = self.base ** (-np.arange(0, self.dims, 2) / self.dims) * self.scale
        if not self.scaling:
            return plain, 1.0
        kind, factor = self.scaling["rope_type"], self.scaling["factor"]
        if kind == "linear":
            return plain / factor, 1.0
        context = self.scaling["original_max_position_embeddings"]
        if kind == "llama3":
            kept = np.clip((context * plain / (2 * math.pi) - 1) / 3, 0, 1)
            return plain * kept + plain / factor * (1 - kept), 1.0
        low, high = (self.dims * math.log(context / (n * 2 * math.pi)) / (2 * math.log(self.base)) for n in (32, 1))
        low, high = max(math.floor(low), 0), min(math.ceil(high), self.dims - 1)
        stretched = np.clip((np.arange(self.dims // 2) - low) / max(high - low, 1e-3), 0, 1)
        return plain * (1 - stretched) + plain / factor * stretched, 0.1 * math.log(factor) + 1


@dataclass(frozen=True)
class Model:
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope
    layers: int
    weights: dict[str, np.ndarray]  # by their names in a checkpoint
    corpus: list[int] = field(default_factory=list)  # real text, for a model that was trained

    @property
    def embeddings(self):
        return self.weights["model.embed_tokens.weight"]

    @cached_property
    def arch(self):
        return Architecture(self.config | {"model_type": "llama", "rms_norm_eps": 1e-5})

    @property
    def config(self):
        scaling = {"rope_scaling": self.rope.scaling} if self.rope.scaling else {}
        return scaling | {
            "hidden_size": self.embeddings.shape[1],
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "num_hidden_layers": self.layers,
            "rope_theta": self.rope.base,
            "partial_rotary_factor": self.rope.dims / self.head_dim,
        }

    def prompt(self, rng, length):
        if not self.corpus:
            return [1, *rng.integers(2, len(self.embeddings), length - 1).tolist()]
        return [1, *np.resize(np.roll(self.corpus, -rng.integers(len(self.corpus))), length - 1).tolist()]


def pick(rng, options):
    return options[rng.integers(len(options))]


def seeded(rng, *, scaled=False):
    head_dim = pick(rng, [16, 32, 48, 64, 80, 96, 128, 256])
    fraction = 0.4 if head_dim == 80 else pick(rng, [1, 1, 1, 0.5, 0.25 if head_dim >= 32 else 0.5])
    rope = Rope(int(head_dim * fraction), pick(rng, [1e4, 5e4, 1e5, 5e5, 1e6, 1e7]), bool(rng.random() < 0.25))
    if scaled or rng.random() < 0.15:
        scaling = {"rope_type": pick(rng, ["linear", "llama3", "yarn"]), "factor": pick(rng, [2.0, 4.0, 8.0, 32.0])}
        rope = replace(rope, scaling=scaling | {"original_max_position_embeddings": pick(rng, [64, 128, 256])})
    kv_heads, hidden = pick(rng, [2, 2, 3, 4]), pick(rng, [64, 96, 128])
    heads = kv_heads * 2

    def weight(rows, columns, gain=1.0):
        drawn = rng.standard_normal((rows, columns), np.float32) * (gain / math.sqrt(rows))
        return drawn.astype(ml_dtypes.bfloat16).astype(np.float32)

    outliers = rng.random() < 0.5
    layers, weights, width = int(rng.integers(3, 9)), {}, kv_heads * head_dim
    shapes = {"self_attn.k": (hidden, width), "self_attn.v": (hidden, width), "self_attn.q": (hidden, 2 * width)}
    shapes |= {"self_attn.o": (2 * width, hidden), "mlp.gate": (hidden, 2 * hidden), "mlp.up": (hidden, 2 * hidden)}
    shapes |= {"mlp.down": (2 * hidden, hidden)}
    for index in range(layers):
        layer = {f"{name}_proj.weight": weight(*shape).T for name, shape in shapes.items()}
        layer["input_layernorm.weight"] = 1 + weight(1, hidden, 0.125)[0]
        layer["post_attention_layernorm.weight"] = np.ones(hidden, np.float32)
        if outliers:
            layer["self_attn.k_proj.bias"] = weight(1, width, 6)[0] * (rng.random(width) < 0.04)
        weights |= {f"model.layers.{index}.{name}": array for name, array in layer.items()}
    weights["model.embed_tokens.weight"] = weight(512, hidden, math.sqrt(512))
    return Model(heads, kv_heads, head_dim, rope, layers, weights)


@cache
def smollm2():
    from tokenizers import Tokenizer

    real = RealModel().model
    arch, corpus = real.arch, Tokenizer.from_file(str(real.folder / "tokenizer.json")).encode(TEXT).ids
    rope = Rope(arch.head_dim, float(arch.config["rope_theta"]))
    return Model(arch.heads, arch.kv_heads, arch.head_dim, rope, arch.layers, real.weights, corpus)
