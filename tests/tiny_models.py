"""Tiny seeded models of mlx-lm's own architectures, saved as model folders."""

import json
from pathlib import Path

import mlx.core as mx
from mlx.utils import tree_flatten

from cacheoracle.reference.mlx.seeded import BUILT_IN_CONFIG, seeded_model
from cacheoracle.tensors.dtypes import dtype_named

VOCABULARY = 128
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
}
LATENT = {"num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 16}
LATENT |= {"qk_nope_head_dim": 16, "v_head_dim": 16}
EXPERTS = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
DEEPSEEK = LATENT | EXPERTS | {"n_routed_experts": 4, "n_shared_experts": 1, "first_k_dense_replace": 1}
LLAMA4 = COMMON | {"model_type": "llama4_text", "num_hidden_layers": 4, "attention_chunk_size": 8}
LLAMA4 |= {"attention_bias": False, "interleave_moe_layer_step": 99, "intermediate_size_mlp": 128}
LLAMA4 |= {"num_experts_per_tok": 1, "num_local_experts": 2, "rope_scaling": None, "use_qk_norm": True}

FAMILIES = {
    "llama": {},
    "qwen3": {},
    "qwen3_moe": EXPERTS | {"num_experts": 4, "decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": True},
    "gemma3_text": {"sliding_window": 8, "sliding_window_pattern": 2, "rope_local_base_freq": 100.0},
    "qwen3_next": BUILT_IN_CONFIG | COMMON | {"num_hidden_layers": 4},
    "deepseek_v3": DEEPSEEK,
    "deepseek_v32": DEEPSEEK | {"index_head_dim": 32, "index_n_heads": 2, "index_topk": 64},
    "glm4_moe_lite": DEEPSEEK,
    "mamba": {"state_size": 8, "conv_kernel": 4, "use_bias": False, "use_conv_bias": True, "time_step_rank": 4},
    "minicpm3": LATENT | {"dim_model_base": 32, "scale_depth": 1.4, "scale_emb": 2.0, "rope_scaling": {}},
    "falcon_h1": {"mamba_d_ssm": 64, "mamba_n_heads": 2, "mamba_d_head": 32, "mamba_d_state": 32},
    "llama4": {"text_config": LLAMA4},
}
NEEDS_FLOAT32 = ("qwen3_moe", "deepseek_v3", "deepseek_v32", "glm4_moe_lite")  # MLX's experts, on the CPU
CHAT_TEMPLATE = (
    "{% if reasoning_effort %}[{{ reasoning_effort }}]{% endif %}"
    "{% for message in messages %}<{{ message.role }}>{{ message.content }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def tiny_config(family, **overrides):
    return COMMON | FAMILIES[family] | {"model_type": family} | overrides


def tiny_model(folder, family="llama", seed=0, dtype=None, tokenizer=False, **overrides):
    """Write the model to `folder` and return its path. Its tokenizer, if asked for, gives each character's code."""
    folder, config = Path(folder), tiny_config(family, **overrides)
    model = seeded_model(config, seed, dtype_named(dtype or ("float32" if family in NEEDS_FLOAT32 else "bfloat16")))
    folder.mkdir(parents=True, exist_ok=True)
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(model.parameters())))
    (folder / "config.json").write_text(json.dumps(config))
    if tokenizer:
        write_tokenizer(folder)
    return folder


def write_tokenizer(folder, chat_template=CHAT_TEMPLATE):
    vocabulary = {chr(code): code for code in range(VOCABULARY)}
    model = {"type": "BPE", "vocab": vocabulary, "merges": []}
    document = {"version": "1.0", "added_tokens": [], "model": model, "decoder": {"type": "Fuse"}}
    (folder / "tokenizer.json").write_text(json.dumps(document))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "\x03", "chat_template": chat_template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
