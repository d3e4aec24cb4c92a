"""A model folder as the port reads it."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file

DTYPES = {"bfloat16": ml_dtypes.bfloat16, "float16": np.float16, "float32": np.float32, "float64": np.float64}


class Architecture:
    """What the forward pass needs to know from config.json."""

    def __init__(self, config):
        self.config, self.family = config, config["model_type"]
        self.layers, self.width = config["num_hidden_layers"], config["hidden_size"]
        self.heads = config["num_attention_heads"]
        self.kv_heads = config.get("num_key_value_heads", self.heads)
        self.head_dim = config.get("head_dim", self.width // self.heads)
        self.rotary_dims = int(self.head_dim * config.get("partial_rotary_factor", 1))
        self.eps = config.get("rms_norm_eps") or config["norm_epsilon"]
        self.gemma = self.family.startswith("gemma")
        self.fused = self.family == "phi3"
        self.layer_norm = self.family == "starcoder2"
        self.qk_norm = self.family in ("qwen3", "qwen3_moe", "gemma3_text")
        self.biased = self.family in ("qwen2", "starcoder2")
        self.tied = config.get("tie_word_embeddings", True)
        self.quantization = config.get("quantization")
        self.experts = config.get("num_experts", 0)
        self.score_cap, self.logit_cap = config.get("attn_logit_softcapping"), config.get("final_logit_softcapping")
        self.score_scale = config.get("query_pre_attn_scalar", self.head_dim) ** -0.5
        self.activation = "gelu_tanh" if self.gemma else "gelu" if self.layer_norm else "silu"
        self.windowed = self.family == "gemma3_text"

    def window(self, layer):
        if self.windowed and (layer + 1) % self.config["sliding_window_pattern"]:
            return self.config["sliding_window"]
        return None

    def is_sparse(self, layer):
        if not self.experts or layer in self.config["mlp_only_layers"]:
            return False
        return (layer + 1) % self.config["decoder_sparse_step"] == 0

    def rope(self, layer):
        """Return the base and the scaling of a layer's rotation."""
        if self.window(layer):
            return self.config["rope_local_base_freq"], None
        return self.config["rope_theta"], self.config.get("rope_scaling")


class Model:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.arch = Architecture(json.loads((self.folder / "config.json").read_text()))
        self.weights = {}
        for file in sorted(self.folder.glob("*.safetensors")):
            for name, array in load_file(file).items():
                array = array if array.dtype == np.uint32 else array.astype(np.float32)
                if ".switch_mlp." in name:
                    self.weights |= {name.replace("switch_mlp", f"experts.{n}"): each for n, each in enumerate(array)}
                else:
                    self.weights[name] = array
