"""Tiny seeded models in varied sizes, whose attention is not flat and whose norm gains are not all 1."""

import json
import random

import numpy as np
from safetensors.numpy import save_file

from port.model import DTYPES, Architecture

KINDS = ("llama", "llama-4bit", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3", "qwen3_moe", "starcoder2")
OUTLIERS = "llama-outliers"  # a few channels of the residual stream are in the hundreds
LARGE_SCORES = "qwen2-large_scores"  # a query times a key exceeds float16 until it is scaled
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def seeded_config(kind, seed):
    pick, family = random.Random(f"{kind} {seed}").choice, kind.split("-")[0]
    width, heads, kv_heads = pick([(64, 4, 2), (64, 4, 1), (128, 8, 2), (128, 4, 4), (192, 6, 2), (96, 6, 3)])
    config = {
        "model_type": family,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "num_hidden_layers": pick([3, 4, 5, 6]),
        "intermediate_size": pick([96, 160, 256]),
        "vocab_size": pick([160, 256, 384]),
        "norm_epsilon" if family == "starcoder2" else "rms_norm_eps": pick([1e-5, 1e-6]),
        "rope_theta": pick([1e4, 5e4, 1e5, 5e5, 1e6]),
        "max_position_embeddings": 2048,
        "tie_word_embeddings": family == "gemma2" or pick([True, False, False]),
    }
    if family in ("qwen3", "qwen3_moe", "gemma2", "gemma3_text"):
        config["head_dim"] = pick([16, 32, 64])
    linear = {"rope_type": "linear", "factor": pick([2.0, 4.0, 8.0])}
    llama3 = LLAMA3 | {"factor": pick([8.0, 32.0]), "original_max_position_embeddings": pick([64, 128])}
    scalings = {"llama": [None, llama3, linear], "qwen2": [None, None, linear], "gemma3_text": [None, linear]}
    if scaling := pick(scalings.get(family, [None])):
        config["rope_scaling"] = scaling
    if family.startswith("gemma"):
        config["query_pre_attn_scalar"] = config["head_dim"] * pick([2, 3, 4]) // 2
    extras = {
        "llama-4bit": {"quantization": {"bits": 4, "group_size": 32}},
        "gemma2": {"attn_logit_softcapping": pick([5.0, 10.0, 50.0]), "final_logit_softcapping": pick([4.0, 30.0])},
        "gemma3_text": {
            "num_hidden_layers": pick([6, 7]),
            "sliding_window": pick([8, 12, 20]),
            "sliding_window_pattern": pick([2, 3]),
            "rope_local_base_freq": pick([1e3, 1e4]),
        },
        "phi3": {"partial_rotary_factor": pick([0.5, 0.75])},
        "qwen3_moe": {
            "num_experts": pick([4, 6, 8]),
            "num_experts_per_tok": pick([2, 3]),
            "moe_intermediate_size": pick([32, 64]),
            "norm_topk_prob": pick([True, False]),
            "decoder_sparse_step": 1,
            "mlp_only_layers": pick([[], [0]]),
        },
    }
    return config | extras.get(kind, {})


def matrices(arch, layer):
    """Return the rows, columns and gain of each linear module of a layer."""
    width, inner = arch.width, arch.config["intermediate_size"]
    queries, keys = arch.heads * arch.head_dim, arch.kv_heads * arch.head_dim

    def gated(name, inner):
        inward = (inner, width, 1.2)
        return {f"{name}.gate_proj": inward, f"{name}.up_proj": inward, f"{name}.down_proj": (width, inner, 0.4)}

    found = {"self_attn.o_proj": (width, queries, 0.5)}
    if arch.fused:
        found["self_attn.qkv_proj"] = (queries + 2 * keys, width, 1.2)
        return found | {"mlp.gate_up_proj": (2 * inner, width, 1.2), "mlp.down_proj": (width, inner, 0.4)}
    found |= {f"self_attn.{letter}_proj": (keys if letter in "kv" else queries, width, 1.2) for letter in "qkv"}
    if arch.layer_norm:
        return found | {"mlp.c_fc": (inner, width, 1.2), "mlp.c_proj": (width, inner, 0.5)}
    if not arch.is_sparse(layer):
        return found | gated("mlp", inner)
    for expert in range(arch.experts):
        found |= gated(f"mlp.experts.{expert}", arch.config["moe_intermediate_size"])
    return found | {"mlp.gate": (arch.experts, width, 1.5)}


def seeded_weights(arch, rng):
    table = (arch.config["vocab_size"], arch.width)
    spread = rng.choice([0.03, 0.08] if arch.gemma else [0.03, 0.1, 0.3])
    weights = {"model.embed_tokens.weight": rng.normal(0, spread, table)}
    if not arch.tied:
        weights["lm_head.weight"] = rng.normal(0, 2 / arch.width**0.5, table)
    norms = {"model.norm": arch.width}
    for layer in range(arch.layers):
        prefix = f"model.layers.{layer}"
        for name, (rows, columns, gain) in matrices(arch, layer).items():
            weights[f"{prefix}.{name}.weight"] = rng.normal(0, gain / columns**0.5, (rows, columns))
            if arch.layer_norm or (arch.biased and name.endswith(("q_proj", "k_proj", "v_proj"))):
                weights[f"{prefix}.{name}.bias"] = rng.normal(0, 0.2 * gain, rows)
        places = ["input", "post_attention", *(["pre_feedforward", "post_feedforward"] if arch.gemma else [])]
        norms |= {f"{prefix}.{place}_layernorm": arch.width for place in places}
        if arch.qk_norm:
            norms |= {f"{prefix}.self_attn.{letter}_norm": arch.head_dim for letter in "qk"}
    for name, size in norms.items():
        weights[f"{name}.weight"] = rng.normal(0.1 if arch.gemma else 1.1, 0.2, size)
        if arch.layer_norm:
            weights[f"{name}.bias"] = rng.normal(0, 0.1, size)
    return weights


def quantized(module, weight, dtype):
    """Return MLX's affine 4-bit tensors for a matrix, in groups of 32."""
    groups = weight.reshape(len(weight), -1, 32)
    lowest, step = groups.min(-1), np.ptp(groups, axis=-1) / 15
    codes = np.rint((groups - lowest[..., None]) / step[..., None]).astype(np.uint32).reshape(len(weight), -1, 8)
    words = np.bitwise_or.reduce(codes << np.arange(0, 32, 4, dtype=np.uint32), axis=-1)
    return {f"{module}.weight": words, f"{module}.scales": step.astype(dtype), f"{module}.biases": lowest.astype(dtype)}


def write_model(folder, kind, seed, dtype=None, **overrides):
    """Write a model, and return its folder. The seed draws the weights' dtype and each key that is not given."""
    config, rng = seeded_config(kind, seed) | overrides, np.random.default_rng([seed, *kind.encode()])
    arch = Architecture(config)
    weights = seeded_weights(arch, rng)
    if kind == OUTLIERS:
        embedding = weights["model.embed_tokens.weight"]
        embedding[::5, rng.choice(arch.width, 3, replace=False)] = rng.uniform(160, 330, (len(embedding[::5]), 3))
    if kind == LARGE_SCORES:
        for letter in "qk":  # the dim that turns slowest
            weights[f"model.layers.1.self_attn.{letter}_proj.bias"][arch.head_dim - 1] = 280
    dtype, stored = DTYPES[dtype or rng.choice(["bfloat16", "bfloat16", "float16", "float32"])], {}
    for name, weight in weights.items():
        if arch.quantization and weight.ndim == 2:
            stored |= quantized(name.removesuffix(".weight"), weight, dtype)
        else:
            stored[name] = weight.astype(dtype)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(stored, folder / "model.safetensors")
    return folder
