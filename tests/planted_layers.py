"""Runtimes with one fault each, planted in one operation of one layer as a port might get it wrong."""

from itertools import cycle

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import ArraysCache

from cacheoracle.reference.runtimes.mlx_lm import MlxLm

LAYER = 1


def wrap(module, call):
    """`call` gets the sound method first."""
    kind = type(module)
    faulty = type(
        kind.__name__, (kind,), {"__call__": lambda self, *a, **k: call(kind.__call__.__get__(self), *a, **k)}
    )
    object.__setattr__(module, "__class__", faulty)


def planted(plant):
    def factory(folder, settings):
        runtime = MlxLm(folder, settings)
        plant(runtime.model.layers[LAYER])
        return runtime

    return factory


@planted
def norm_epsilon(layer):
    layer.post_attention_layernorm.eps = 0.1


@planted
def projection(layer):
    layer.self_attn.v_proj.weight = layer.self_attn.v_proj.weight[::-1]


@planted
def rope_pairing(layer):
    layer.self_attn.rope.traditional = True


@planted
def score_scale(layer):
    layer.self_attn.scale *= 1.25


@planted
def activation(layer):
    mlp = layer.mlp
    wrap(mlp, lambda sound, x: mlp.down_proj(nn.gelu(mlp.gate_proj(x)) * mlp.up_proj(x)))


@planted
def residual(layer):
    def block(sound, x, mask=None, cache=None):
        h = x + 0.5 * layer.self_attn(layer.input_layernorm(x), mask, cache)
        return h + layer.mlp(layer.post_attention_layernorm(h))

    wrap(layer, block)


FIRST_PROBES = {
    "norm_epsilon": "post_attention_layernorm",
    "projection": "self_attn.v_proj",
    "rope_pairing": "self_attn.rope.0",
    "score_scale": "self_attn.sdpa",
    "activation": "mlp.down_proj.input",
    "residual": "post_attention_layernorm.input",
}


@planted
def shy(layer):
    """Like a runtime that leaves its fast path when something is patched."""
    fused = mx.fast.rope
    wrap(layer.self_attn.k_proj, lambda sound, x: sound(x) * (1 if mx.fast.rope is fused else 2))


@planted
def restless(layer):
    calls = iter(range(1, 100))
    wrap(layer.self_attn.k_proj, lambda sound, x: sound(x) * next(calls))


class LoopedLayers(MlxLm):
    """The layers run once for each set of entries, as in nanbeige."""

    def make_cache(self):
        return super().make_cache() + super().make_cache()

    def forward(self, ids, cache):
        rows = self.model.model.embed_tokens(ids)
        for layer, entry in zip(cycle(self.layers), cache):
            rows = layer(rows, "causal", entry)
        return self.model.lm_head(rows), rows


class EntryBeforeTheLayers(MlxLm):
    """The first entry belongs to the embedding, as in longcat_flash_ngram."""

    def make_cache(self):
        return [ArraysCache(1), *super().make_cache()]

    def forward(self, ids, cache):
        cache[0][0] = ids
        return super().forward(ids, cache[1:])
