"""Make mlx-lm models whose weights are the same on every machine. The built-in model is one of them."""

import importlib
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from blake3 import blake3
from mlx.utils import tree_flatten

from cacheoracle.reference.mlx.arrays import from_bits
from cacheoracle.tensors.bits import round_to
from cacheoracle.tensors.dtypes import BFLOAT16, Array, DType

BUILT_IN_CONFIG: dict[str, Any] = {
    "model_type": "qwen3_next",
    "num_hidden_layers": 36,
    "full_attention_interval": 4,
    "hidden_size": 64,
    "intermediate_size": 128,
    "vocab_size": 256,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "rope_theta": 10_000_000.0,
    "max_position_embeddings": 262_144,
    "rms_norm_eps": 1e-6,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 4,
    "num_experts": 0,
    "num_experts_per_tok": 0,
    "decoder_sparse_step": 1,
    "moe_intermediate_size": 0,
    "shared_expert_intermediate_size": 0,
    "mlp_only_layers": [],
    "tie_word_embeddings": False,
}
# A zero gain leaves a zero with the sign of its input, and at position 0 the rotation keeps that sign. The seed is
# one that makes it negative in head 1 alone, by a margin that no rounding can cross.
BUILT_IN_SEED = 45
ZERO_GAIN_LAYER, ZERO_GAIN_DIM = 35, 2


def builtin_model() -> Any:
    model = seeded_model(BUILT_IN_CONFIG, BUILT_IN_SEED)
    model.layers[ZERO_GAIN_LAYER].self_attn.k_norm.weight[ZERO_GAIN_DIM] = 0
    return model


def seeded_model(config: Mapping[str, Any], seed: int = 0, dtype: DType = BFLOAT16) -> Any:
    architecture = importlib.import_module(f"mlx_lm.models.{config['model_type']}")
    return seed_weights(architecture.Model(architecture.ModelArgs.from_dict(dict(config))), seed, dtype)


def save_seeded_model(config: Mapping[str, Any], folder: Path) -> None:
    folder.mkdir()
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(seeded_model(config).parameters())))
    (folder / "config.json").write_text(json.dumps(dict(config)))


def seed_weights(model: Any, seed: int, dtype: DType = BFLOAT16) -> Any:
    weights = [
        (name, from_bits(round_to(_values(name, tuple(array.shape), seed), dtype), dtype))
        for name, array in tree_flatten(model.parameters())
        if mx.issubdtype(array.dtype, mx.floating)
    ]
    model.load_weights(weights, strict=False)
    model.eval()
    return model


def _values(name: str, shape: tuple[int, ...], seed: int) -> Array:
    """Return bytes of BLAKE3's output times a power of two, so that they depend on no library or rounding mode."""
    stream = blake3(f"{seed} {name}".encode()).digest(math.prod(shape))
    uniform = (2 * np.frombuffer(stream, np.int8).astype(np.float32).reshape(shape) + 1) / 256  # never zero
    if len(shape) == 1:
        return 1 + np.round(uniform * 16) / 64 if name.endswith(("weight", ".D")) else uniform / 4
    if "embed" in name and len(shape) == 2:
        return uniform
    fan_in = shape[1] if "conv" in name else shape[-1]
    return np.asarray(uniform / (1 << (fan_in.bit_length() - 1) // 2))
