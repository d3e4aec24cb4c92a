"""The forward pass. Each step hands its value to `at`, where a planted mistake can change it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np

from port.model import DTYPES

erf = np.vectorize(math.erf, otypes=[np.float64])


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


ACTIVATIONS = {
    "silu": lambda x: x * sigmoid(x),
    "gelu": lambda x: 0.5 * x * (1 + erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x: 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))),
    "quick_gelu": lambda x: x * sigmoid(1.702 * x),
    "relu": lambda x: np.maximum(x, 0),
    "relu2": lambda x: np.maximum(x, 0) ** 2,
}


def frequencies(dims, base, scaling):
    plain = float(base) ** (-np.arange(0, dims, 2) / dims)
    if not scaling:
        return plain
    slowed = plain / scaling["factor"]
    if scaling.get("rope_type", scaling.get("type")) == "linear":
        return slowed
    turns = scaling["original_max_position_embeddings"] * plain / (2 * np.pi)
    low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
    return slowed + np.clip((turns - low) / (high - low), 0, 1) * (plain - slowed)


@dataclass(frozen=True)
class Style:
    """The choices in which correct engines differ."""

    dtype: str = "float32"
    rounds_scores: bool = True  # a fused attention kernel does not
    rounds_before_gain: bool = True
    rounds_steps: bool = True  # without it, only the cache is rounded to the dtype
    pieces: int = 1  # each product is summed in this many
    tiled: bool = False  # it rounds RoPE's tables, and the softmax's powers before it divides by their sum


@dataclass(frozen=True)
class Plant:
    """A mistake as the engine makes it: its changes by site, and where and when they apply."""

    name: str
    changes: dict
    params: dict = field(default_factory=dict)
    layers: tuple[int, ...] | None = None  # None is everywhere, also outside the layers
    when: Callable = lambda engine: True

    def applies(self, engine):
        return (self.layers is None or engine.layer in self.layers) and self.when(engine)


def in_decode(engine):
    return engine.decoding


class Engine:
    def __init__(self, model, style, plants=()):
        self.model, self.arch, self.style, self.plants = model, model.arch, style, plants
        self.wide = np.float64 if style.dtype == "float64" else np.float32
        self.loaded, self.keys, self.values = {}, {}, {}
        self.hidden_states = [[] for _ in range(self.arch.layers + 1)]
        self.layer, self.length, self.decoding, self.stage = None, 0, False, "cold-prefill"

    def at(self, site, value, **facts):
        for plant in self.plants:
            if site in plant.changes and plant.applies(self):
                value = plant.changes[site](value, SimpleNamespace(engine=self, layer=self.layer, **facts))
        return value

    def narrow(self, x):
        return np.asarray(x).astype(DTYPES[self.style.dtype], copy=False).astype(self.wide, copy=False)

    def round(self, x):
        return self.narrow(x) if self.style.rounds_steps else np.asarray(x, self.wide)

    def stored(self, module):
        """Return a module's weight as it is in the file, with quantized codes decoded."""
        weights = self.model.weights
        weight = weights[f"{module}.weight"]
        if f"{module}.scales" not in weights:
            return weight
        bits, scales = self.arch.quantization["bits"], weights[f"{module}.scales"]
        shifts = self.at("code-shifts", np.arange(0, 32, bits, dtype=np.uint32))
        codes = ((weight[..., None] >> shifts) & (2**bits - 1)).reshape(*scales.shape, -1).astype(np.float32)
        return (codes * scales[..., None] + weights[f"{module}.biases"][..., None]).reshape(len(weight), -1)

    def weight(self, module):
        if module not in self.loaded:
            weight = self.at("weight", self.stored(self.at("module", module)), module=module)
            self.loaded[module] = self.round(weight)
        return self.loaded[module]

    def add_bias(self, x, module):
        bias = self.model.weights.get(f"{self.at('module', module)}.bias")
        return x if bias is None else self.round(x + self.at("bias", self.round(bias), module=module))

    def linear(self, x, module):
        product = self.product(self.at("linear-input", x, module=module), self.weight(module).T)
        return self.at("linear-output", self.add_bias(self.round(product), module), module=module)

    def product(self, x, weight):
        if self.style.pieces == 1:
            return x @ weight
        step = len(weight) // self.style.pieces
        return sum(x[:, at : at + step] @ weight[at : at + step] for at in range(0, len(weight), step))

    def norm(self, x, module):
        if self.at("skips", False, module=module):
            return x
        if self.at("centres", self.arch.layer_norm):
            x = x - x.mean(-1, keepdims=True)
        mean_square, eps = self.at("mean-square", (x * x).mean(-1, keepdims=True), x=x), self.at("eps", self.arch.eps)
        x = x / self.at("root", np.sqrt(mean_square + eps), mean_square=mean_square, eps=eps)
        gain = self.weight(module)
        gain = self.at("gain", 1 + gain if self.arch.gemma else gain, module=module)
        return self.add_bias(self.round((self.round(x) if self.style.rounds_before_gain else x) * gain), module)

    def rotation(self, role):
        """Return the frequencies, the two dims that turn together at each, and the factor on those dims."""
        base, scaling = self.arch.rope(self.layer)
        dims = self.arch.rotary_dims
        rates = frequencies(dims, self.at("base", base, role=role), self.at("scaling", scaling, role=role))
        return rates, np.arange(dims).reshape(2, -1), 1

    def rotate(self, x, positions, role):
        rates, pairs, factor = self.rotation(role)
        wide = self.wide if self.style.rounds_steps else np.float64
        angles = self.at("positions", positions, role=role).astype(wide)[:, None] * rates.astype(wide)
        angles = self.at("angles", angles, role=role)
        first, second = self.at("pairs", pairs, role=role)
        cos, sin = ((factor * wave(angles)).astype(self.wide) for wave in (np.cos, np.sin))
        if self.style.tiled:
            cos, sin = self.round(cos), self.round(sin)
        rotated = x.copy()
        rotated[..., first] = x[..., first] * cos - x[..., second] * sin
        rotated[..., second] = x[..., second] * cos + x[..., first] * sin
        return self.at("rotated", self.round(rotated), role=role)

    def cap(self, x, limit):
        return self.round(self.round(np.tanh(self.round(x / limit))) * limit) if limit else x

    def project(self, x, name):
        """Return the queries, keys and values, each as [head, position, dim]."""
        arch = self.arch
        if arch.fused:
            cuts = np.cumsum([arch.heads, arch.kv_heads]) * arch.head_dim
            parts = np.split(self.linear(x, f"{name}.qkv_proj"), cuts, axis=-1)
        else:
            parts = [self.linear(x, f"{name}.{letter}_proj") for letter in "qkv"]
        return [self.at("projected", part).reshape(len(x), -1, arch.head_dim).swapaxes(0, 1) for part in parts]

    def attention(self, x, name, positions):
        arch, layer = self.arch, self.layer
        queries, keys, values = self.project(x, name)
        if arch.qk_norm:
            queries, keys = self.norm(queries, f"{name}.q_norm"), self.norm(keys, f"{name}.k_norm")
        queries, keys = self.rotate(queries, positions, "queries"), self.rotate(keys, positions, "keys")
        for role, cache, rows in ("keys", self.keys, keys), ("values", self.values, values):
            rows = self.narrow(self.at("stored", rows, role=role))
            cache[layer] = np.concatenate([cache[layer], rows], axis=1) if layer in cache else rows
        owners = self.at("kv-heads", np.arange(arch.heads) // (arch.heads // arch.kv_heads))
        keys, values = self.keys[layer][owners], self.at("cached-values", self.values[layer])[owners]

        rounded = self.round if self.style.rounds_scores else np.asarray
        products = self.at("products", queries @ keys.swapaxes(1, 2))
        scores = rounded(products * self.at("score-scale", arch.score_scale))
        ages = positions[:, None] - np.arange(keys.shape[1])
        scores = self.at("scores", self.cap(scores, self.at("score-cap", arch.score_cap)), ages=ages)
        visible = self.at("causal", ages >= 0, ages=ages) & (ages < (self.at("window", arch.window(layer)) or np.inf))
        scores = np.where(visible, scores, -np.inf)
        if self.style.tiled:
            powers = np.exp(scores - scores.max(-1, keepdims=True))
            mixed = self.round(self.round(powers) @ values / powers.sum(-1, keepdims=True))
        else:
            mixed = self.round(rounded(self.at("probabilities", softmax(scores), scores=scores)) @ values)
        return self.linear(self.at("head-outputs", mixed).swapaxes(0, 1).reshape(len(x), -1), f"{name}.o_proj")

    def activate(self, x):
        return self.round(self.at("activated", ACTIVATIONS[self.at("activation", self.arch.activation)](x), x=x))

    def mlp(self, x, name):
        if self.arch.layer_norm:
            return self.linear(self.activate(self.linear(x, f"{name}.c_fc")), f"{name}.c_proj")
        if self.arch.fused:
            gate, up = np.split(self.linear(x, f"{name}.gate_up_proj"), 2, axis=-1)
        else:
            gate, up = self.linear(x, f"{name}.gate_proj"), self.linear(x, f"{name}.up_proj")
        return self.linear(self.round(self.activate(gate) * up), f"{name}.down_proj")

    def mixture(self, x, name):
        config, logits = self.arch.config, self.linear(x, f"{name}.gate")
        scores = self.round(self.at("router", softmax(logits), logits=logits))
        chosen = np.argsort(-scores, axis=-1, kind="stable")[:, : self.at("top-k", config["num_experts_per_tok"])]
        shares = np.take_along_axis(scores, chosen, -1)
        if self.at("renormalises", config["norm_topk_prob"]):
            shares = self.round(shares / shares.sum(-1, keepdims=True))
        shares, total = self.at("shares", shares), np.zeros_like(x)
        for expert in np.unique(chosen):
            rows, slots = np.nonzero(chosen == expert)
            total[rows] += self.round(shares[rows, slots, None] * self.mlp(x[rows], f"{name}.experts.{expert}"))
        return self.round(total)

    def add(self, stream, branch, kind, **facts):
        return self.round(self.at(f"{kind}-residual", stream, **facts) + self.round(self.at(f"{kind}-branch", branch)))

    def block(self, x, positions):
        name, gemma = f"model.layers.{self.layer}", self.arch.gemma
        normed = self.norm(x, f"{name}.input_layernorm")
        branch = self.attention(normed, f"{name}.self_attn", positions)
        if gemma:
            branch = self.norm(branch, f"{name}.post_attention_layernorm")
        middle = self.add(x, branch, "attention", normed=normed)
        normed = self.norm(middle, f"{name}.{'pre_feedforward' if gemma else 'post_attention'}_layernorm")
        branch = (self.mixture if self.arch.is_sparse(self.layer) else self.mlp)(normed, f"{name}.mlp")
        if gemma:
            branch = self.norm(branch, f"{name}.post_feedforward_layernorm")
        return self.add(middle, branch, "mlp", normed=normed, layer_input=x)

    @np.errstate(all="ignore")  # some mistakes overflow
    def trunk(self, tokens, decoding=False):
        """Append the tokens to the cache, and return the last layer's output."""
        arch, positions = self.arch, np.arange(self.length, self.length + len(tokens))
        self.decoding, self.length = decoding, self.length + len(tokens)
        x = self.weight("model.embed_tokens")[tokens]
        if arch.gemma:
            # mlx-lm's Gemma 3 keeps this factor in bfloat16 at any precision.
            factor = np.array(arch.width**0.5, DTYPES["bfloat16" if arch.windowed else self.style.dtype])
            x = self.round(x * float(factor))
        x = self.round(self.at("embedding", x, positions=positions))
        for layer in range(arch.layers):
            self.layer = layer
            self.hidden_states[layer].append(x)
            x = self.block(x, positions)
        self.layer = None
        return x

    @np.errstate(all="ignore")
    def step(self, tokens, decoding=False):
        """Append the tokens to the cache, and return their logits."""
        arch, x = self.arch, self.norm(self.trunk(tokens, decoding), "model.norm")
        self.hidden_states[-1].append(x)
        logits = self.linear(x, "model.embed_tokens" if arch.tied else "lm_head")
        return self.round(self.at("logits", self.cap(logits, self.at("logit-cap", arch.logit_cap))))

    def run(self, tokens, decoded=0):
        """Prefill all but the last `decoded` tokens, decode those one by one, and return every row of logits."""
        cut = len(tokens) - decoded
        return np.concatenate([self.step(tokens[:cut]), *(self.step([token], True) for token in tokens[cut:])])

    def generate(self, prompt, count):
        tokens = [int(self.step(prompt)[-1].argmax())]
        while len(tokens) < count:
            tokens.append(int(self.step(tokens[-1:], decoding=True)[-1].argmax()))
        return tokens
