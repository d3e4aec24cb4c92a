"""A seeded 36-layer qwen4_exp with its MTP head, saved as MTPLX's loader expects it."""

import json

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.models.switch_layers import SwitchLinear
from tiny_models import VOCABULARY, write_tokenizer

from cacheoracle.reference.mlx.seeded import seed_weights

QUANTIZATION = {"group_size": 32, "bits": 8}
TEXT_CONFIG = {
    "model_type": "qwen4_exp_text",
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_hidden_layers": 36,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "hc_lowrank": 32,
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_compress_ratio": 4,
    "indexer_head_dim": 32,
    "indexer_budget": 32,
    "ple_layer_ids": [],
}
ZERO_GAIN_DIMS = slice(2, 6)


def tiny_qwen4(folder):
    """Layer 35's key norm has a few zero gains, so the model computes zeros of both signs at position 0."""
    from mtplx.models import qwen4_exp

    config = {"model_type": "qwen4_exp", "text_config": TEXT_CONFIG, "quantization": QUANTIZATION}
    model = seed_weights(qwen4_exp.Model(qwen4_exp.ModelArgs.from_dict(config)), 0)
    model.layers[35].self_attn.k_norm.weight[ZERO_GAIN_DIMS] = 0
    head = seed_weights(qwen4_exp.Qwen4ExpMTP(model.language_model.args), 1)
    folder.mkdir(parents=True, exist_ok=True)
    for module, name, prefix in ((model, "model", ""), (head, "mtp", "mtp.")):
        # MLX's CPU back end runs unquantized experts in float32 only.
        nn.quantize(module, **QUANTIZATION, class_predicate=lambda _, part: isinstance(part, SwitchLinear))
        weights = {prefix + key: array for key, array in tree_flatten(module.parameters())}
        mx.save_safetensors(str(folder / f"{name}.safetensors"), weights)
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)
    return folder
