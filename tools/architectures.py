"""Tiny configs of architectures that both transformers and mlx-lm have, and models seeded from them in transformers."""

import copy
import json
import zlib
from pathlib import Path

import torch
import transformers

VOCABULARY = 96
WINDOW = 6
IDS = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
# No value is a library's default, so that a setting which one side ignores shows.
DENSE = IDS | {
    "hidden_size": 64,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rope_theta": 3000.0,
    "rms_norm_eps": 3e-4,
    "tie_word_embeddings": False,
}
HEADS = DENSE | {"head_dim": 16}
TIED = {"tie_word_embeddings": True}
SLIDING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
ONE_HEAD_EACH = DENSE | {"num_key_value_heads": 4}
LAYER_NORM = {"layer_norm_eps": 3e-4}
TOP_2 = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN_EXPERTS = TOP_2 | {"num_experts": 4, "norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []}
GROUPED_EXPERTS = TOP_2 | {"n_routed_experts": 8, "n_shared_experts": 1, "n_group": 2, "topk_group": 1}
GROUPED_EXPERTS |= {"first_k_dense_replace": 1, "routed_scaling_factor": 1.5, "norm_topk_prob": True}
LATENT = ONE_HEAD_EACH | {"q_lora_rank": 24, "kv_lora_rank": 32}
LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
DELTA_RULE = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_conv_kernel_dim": 4}
DELTA_RULE |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "full_attention_interval": 2}
DELTA_RULE |= {"layer_types": ["linear_attention", "full_attention"], "partial_rotary_factor": 0.5}
MAMBA = IDS | {"hidden_size": 64, "num_hidden_layers": 2, "state_size": 8, "conv_kernel": 4, "time_step_rank": 4}
MAMBA_2 = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 8, "mamba_n_groups": 1, "mamba_chunk_size": 8}
GPT = IDS | {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 512, "layer_norm_epsilon": 3e-4}
PLAIN_ROPE = {"rope_type": "default", "rope_theta": 3000.0}
YARN = {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}}
YARN["rope_scaling"] |= {"mscale": 0.7, "mscale_all_dim": 0.7, "beta_fast": 32, "beta_slow": 1}
LONG_ROPE = {"rope_scaling": {"type": "longrope", "original_max_position_embeddings": 512}}
LONG_ROPE["rope_scaling"] |= {"short_factor": [1.0, 1.5, 2.0, 3.0], "long_factor": [1.0, 1.5, 2.0, 3.0]}

CONFIGS = {
    "apertus": DENSE | {"qk_norm": True, "post_norm": False, "mlp_bias": False} | {"rope_parameters": PLAIN_ROPE},
    "cohere": DENSE | TIED | LAYER_NORM | {"logit_scale": 0.3},
    "cohere2": HEADS | TIED | LAYER_NORM | SLIDING | {"sliding_window_pattern": 2, "logit_scale": 0.3},
    "deepseek_v2": LATENT | GROUPED_EXPERTS | {"norm_topk_prob": False, "topk_method": "greedy"} | YARN,
    "deepseek_v3": LATENT | GROUPED_EXPERTS,
    "deepseek_v32": LATENT | GROUPED_EXPERTS | {"index_head_dim": 16, "index_n_heads": 2, "index_topk": 64},
    "dots1": HEADS | GROUPED_EXPERTS,
    "ernie4_5": HEADS,
    "exaone4": HEADS | SLIDING | {"sliding_window_pattern": "LG"},
    "falcon_h1": HEADS | MAMBA_2 | {"mamba_d_ssm": 128},
    "falcon_mamba": MAMBA,
    "gemma": HEADS | TIED,
    "gemma2": HEADS | TIED | SLIDING | {"query_pre_attn_scalar": 12, "attn_logit_softcapping": 4.0},
    "gemma3_text": HEADS | TIED | SLIDING | {"sliding_window_pattern": 2, "rope_local_base_freq": 200.0},
    "glm": HEADS | {"partial_rotary_factor": 0.5},
    "glm4": HEADS | {"partial_rotary_factor": 0.5},
    "glm4_moe": HEADS | GROUPED_EXPERTS | {"partial_rotary_factor": 0.5, "use_qk_norm": True},
    "glm4_moe_lite": LATENT | GROUPED_EXPERTS,
    "gpt2": GPT | {"n_ctx": 512},
    "gpt_bigcode": GPT | {"n_inner": 80},
    "gpt_neox": ONE_HEAD_EACH | LAYER_NORM | {"intermediate_size": 256, "rotary_pct": 0.5, "rotary_emb_base": 3000},
    "gpt_oss": HEADS | SLIDING | LOCAL_EXPERTS,
    "gptj": GPT | {"rotary_dim": 8},
    "granite": DENSE | {"embedding_multiplier": 2.0, "residual_multiplier": 0.6, "attention_multiplier": 0.2},
    "granitemoe": DENSE | LOCAL_EXPERTS | {"logits_scaling": 3.0, "attention_multiplier": 0.2},
    "helium": HEADS,
    "hunyuan_v1_dense": HEADS,
    "jamba": DENSE
    | {"num_experts": 4, "num_experts_per_tok": 2, "attn_layer_period": 2, "attn_layer_offset": 1}
    | {"mamba_d_state": 8, "mamba_dt_rank": 4},
    "lfm2": DENSE
    | TIED
    | {"layer_types": ["conv", "full_attention"], "norm_eps": 3e-4, "block_multiple_of": 16}
    | {"block_dim": 64},
    "llama": DENSE | {"attention_bias": True, "mlp_bias": True},
    "mamba": MAMBA,
    "mamba2": MAMBA | {"num_heads": 4, "head_dim": 32, "n_groups": 1, "chunk_size": 8, "intermediate_size": 128},
    "minicpm3": LATENT | {"dim_model_base": 32, "scale_depth": 1.4, "scale_emb": 2} | LONG_ROPE,
    "mistral": DENSE | {"sliding_window": WINDOW},
    "mixtral": DENSE | LOCAL_EXPERTS,
    "nemotron": DENSE | {"norm_eps": 3e-4, "partial_rotary_factor": 0.5},
    "olmo2": DENSE,
    "olmo3": DENSE | SLIDING,
    "olmoe": DENSE | {"num_experts": 4, "num_experts_per_tok": 2},
    "phi": DENSE | LAYER_NORM | {"partial_rotary_factor": 0.5},
    "phi3": DENSE | {"original_max_position_embeddings": 512},
    "phimoe": DENSE | LOCAL_EXPERTS | {"attention_bias": True, "lm_head_bias": True},
    "qwen2": DENSE,
    "qwen2_moe": DENSE | QWEN_EXPERTS | {"shared_expert_intermediate_size": 40},
    "qwen3": HEADS,
    "qwen3_moe": HEADS | QWEN_EXPERTS,
    "qwen3_next": HEADS | QWEN_EXPERTS | DELTA_RULE | {"shared_expert_intermediate_size": 40},
    "seed_oss": HEADS,
    "smollm3": DENSE | {"no_rope_layer_interval": 2},
    "stablelm": DENSE | LAYER_NORM | {"partial_rotary_factor": 0.5},
    "starcoder2": DENSE | TIED | {"norm_epsilon": 3e-4},
}


def seeded(name, seed=0, **overrides):
    """Return a float32 model. Unlike transformers' own start, it has no gain of exactly 1 and no bias of 0."""
    config = transformers.AutoConfig.for_model(name, **copy.deepcopy(CONFIGS[name] | overrides))
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval().requires_grad_(False)
    for path, weight in model.state_dict().items():
        if not weight.is_floating_point() or not weight.ndim:
            continue
        noise = torch.randn(
            weight.shape, generator=torch.Generator().manual_seed(zlib.crc32(f"{seed} {path}".encode()))
        )
        if weight.ndim == 1 or path.endswith(("bias", "A_log")):
            weight += noise / 8
        else:
            weight.copy_(noise / (2 if "conv" in path else 8))
    return model


def save(name, folder, seed=0, dtype=torch.float32, **overrides):
    """Write the seeded model as transformers saves it, and return the folder."""
    seeded(name, seed, **overrides).to(dtype).save_pretrained(folder)
    return Path(folder)


def add_classic_keys(name, folder, **overrides):
    """Add the keys that transformers 4 wrote, such as `rope_theta`. Most checkpoints on the hub have those."""
    path = Path(folder, "config.json")
    saved = json.loads(path.read_text())
    rope = saved.get("rope_parameters") or {}
    scaled = rope.get("rope_type", "default") != "default"
    path.write_text(
        json.dumps(({"rope_scaling": rope if scaled else None} if rope else {}) | CONFIGS[name] | overrides | saved)
    )
