"""Compares the settings of two checkpoints: config.json with config.json, or with a GGUF file's metadata."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from cacheoracle.causes import kinds
from cacheoracle.tensors.config import ModelConfig
from cacheoracle.text import clipped
from cacheoracle.weights.checkpoint import Checkpoint
from cacheoracle.weights.result import ConversionFault

SAME_NUMBER = 1e-5  # relative: GGUF stores float32, and its converter computes RoPE's factors in float32
# These keys do not change what a language model computes. Token ids are compared with the tokenizer.
_IDLE = re.compile(
    r"^_|_config$|token_(ids?|index)$|^quantization|dtype$|version$|drop|^init|loss|^output_(att|hid|rou)|jitter"
    r"|^(architectures|auto_map|model_type|use_cache|cache_implementation|pretraining_tp|return_dict|id2label|label2id"
    r"|task_specific_params|summary_\w+|mtp_\w+|unsloth_\w+|tie_word_embeddings|gradient_checkpointing)$"
)
_ROPE_KEYS = ("rope_parameters", "rope_scaling", "rope_theta", "rope_local_base_freq", "partial_rotary_factor")
_DERIVED = ("head_dim", "num_key_value_heads", "layer_types")
_TIED = "tie_word_embeddings"
# A GGUF key, and the keys of config.json that give its value.
_COPIED = {
    "embedding_length": ("hidden_size", "n_embd"),
    "attention.head_count": ("num_attention_heads", "n_head"),
    "attention.head_count_kv": ("num_key_value_heads",),
    "attention.key_length": ("head_dim",),
    "attention.value_length": ("head_dim",),
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps",),
    "attention.layer_norm_epsilon": ("layer_norm_epsilon",),
    "attention.scale": ("attention_multiplier",),
    "embedding_scale": ("embedding_multiplier",),
    "residual_scale": ("residual_multiplier",),
    "logit_scale": ("logits_scaling",),
    "attn_logit_softcapping": ("attn_logit_softcapping",),
    "final_logit_softcapping": ("final_logit_softcapping",),
    "expert_count": ("num_local_experts", "num_experts"),
    "expert_used_count": ("num_experts_per_tok",),
    "ssm.conv_kernel": ("linear_conv_kernel_dim",),
    "ssm.state_size": ("linear_key_head_dim",),
    "ssm.group_count": ("linear_num_key_heads",),
    "ssm.time_step_rank": ("linear_num_value_heads",),
    "full_attention_interval": ("full_attention_interval",),
}
_WINDOW_PERIODS = {"gemma2": 2, "gemma3": 6}  # llama.cpp's, where a file gives no pattern
_GEMMA2_DEFAULTS = {"attention.sliding_window": 4096, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}


class ComparedSetting(NamedTuple):
    key: str  # as the original names it
    wanted: Any
    found: Any  # what the loader uses; None for nothing
    place: str  # where the converted checkpoint keeps it
    stated: bool = True  # False where the loader falls back on its default
    binding: bool = True  # False where an honest converter may differ, so that it gets only a warning

    @property
    def agrees(self) -> bool:
        return _same(self.wanted, self.found)

    def fault(self) -> ConversionFault:
        default = "" if self.found is None else f", so the loader uses {_shown(self.found)}"
        found = f"is {_shown(self.found)}" if self.stated else f"is missing{default}"
        text = f"is {_shown(self.wanted)} in the original, but {self.place} {found}"
        return ConversionFault(kinds.CONFIG_KEY, "exact", self.key, text, {"key": self.key.partition(".")[0]})


def folder_settings(
    converted: Checkpoint, original: Checkpoint, defaults: Mapping[str, Any]
) -> Iterator[ComparedSetting]:
    """Compare two configs. `defaults` has the keys that the loader reads, with the defaults that are known."""
    wanted, found = _flat(original.settings), _flat(converted.settings)
    place = "the converted config's"
    types = [str(each.settings.get("model_type")).removesuffix("_text") for each in (original, converted)]
    yield ComparedSetting("model_type", types[0], types[1], place, "model_type" in converted.settings)
    tied, now = (ModelConfig(each.settings).table.get(_TIED) for each in (original, converted))
    has_head = any(name.endswith("lm_head.weight") for name in converted.weights)
    # A tied head may become a copy of the embedding, which the weights' comparison covers.
    if (
        (used := defaults.get(_TIED) if now is None else now) is not None
        and tied is not None
        and not (tied and has_head)
    ):
        yield ComparedSetting(_TIED, tied, used, place, now is not None)
    ignored = "rope_theta" in defaults and "rope_parameters" not in defaults and "rope_theta" not in converted.settings
    if ignored and "rope_theta" in wanted:  # many of mlx-lm's models look only at the top of the config
        was_read = "rope_theta" in original.settings
        yield ComparedSetting("rope_theta", wanted.pop("rope_theta"), defaults["rope_theta"], place, False, was_read)
        found.pop("rope_theta", None)
    for key in wanted | found:
        value, used = (table.get(key, defaults.get(key)) for table in (wanted, found))
        if value or used:
            # Where the original leaves a key open, a library may have written out its default.
            binding = value is not None or key.startswith("rope_scaling") or (key in wanted and key not in _DERIVED)
            yield ComparedSetting(key, value, used, place, key in found, binding)


def _flat(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys that matter, with RoPE's in one spelling: transformers 5 moved them into rope_parameters."""
    config = ModelConfig(settings)
    table = {key: value for key, value in config.table.items() if not (_IDLE.search(key) or key in _ROPE_KEYS)}
    if config.table.get("use_sliding_window") is False:
        table.pop("sliding_window", None)
    if "sliding_window_pattern" not in table and "_sliding_window_pattern" in config.table:
        table["sliding_window_pattern"] = config.table["_sliding_window_pattern"]
    if "num_local_experts" in table and str(settings.get("model_type")).startswith("qwen"):  # transformers 5 renames it
        table["num_experts"] = table.pop("num_local_experts")
    rope = _rope(config)
    return table | {key if key in _ROPE_KEYS else f"rope_scaling.{key}": value for key, value in rope.items()}


def _rope(config: ModelConfig) -> dict[str, Any]:
    """Return the rotation of the layers with full attention, and the base of those with a window."""
    table = config.table
    tables = [table[key] for key in ("rope_scaling", "rope_parameters") if isinstance(table.get(key), dict)]
    nested = {key: value for each in tables for key, value in each.items()}
    rope = {key: table.get(key) for key in _ROPE_KEYS[2:]}
    if isinstance(full := nested.get("full_attention"), dict):
        local = nested.get("sliding_attention")
        nested = {**full, "rope_local_base_freq": local.get("rope_theta") if isinstance(local, dict) else None}
    rope |= {"rope_type" if key == "type" else key: value for key, value in nested.items()}
    if rope.get("rope_type") in ("su", "longrope"):
        rope["rope_type"] = "longrope"
        rope.setdefault("original_max_position_embeddings", table.get("original_max_position_embeddings"))
    return {key: value for key, value in rope.items() if value not in (None, "default")}


def gguf_settings(converted: Checkpoint, original: Checkpoint) -> Iterator[ComparedSetting]:
    """Compare what llama.cpp reads from a file, its defaults included, with the original's config."""
    config, name = ModelConfig(original.settings), str(converted.settings["general.architecture"])
    table, rope = config.table, _rope(config)
    stated = {key.removeprefix(f"{name}."): value for key, value in converted.settings.items()}
    own = ModelConfig(stated)
    heads = own.size("attention.head_count")
    even = (own.size("embedding_length") or 0) // (heads or 1)
    defaults = {
        "attention.head_count_kv": heads,
        "attention.key_length": even,
        "attention.value_length": even,
        "rope.dimension_count": stated.get("attention.key_length", even),
        "rope.freq_base": 1e4,
        "rope.freq_base_swa": 1e4,
        "rope.scaling.factor": stated.get("rope.scale_linear", 1.0),
        "rope.scaling.type": "linear",
        "rope.scaling.original_context_length": stated.get("context_length"),
        "rope.scaling.attn_factor": 1.0,
        "full_attention_interval": 4,
    } | (_GEMMA2_DEFAULTS if name == "gemma2" else {})

    def compared(key: str, wanted: Any, place: str, binding: bool = True) -> Iterator[ComparedSetting]:
        if wanted is not None:
            found = stated.get(place, defaults.get(place))
            if isinstance(found, list) and not isinstance(wanted, list) and len(set(found)) == 1:
                found = found[0]  # one value for each layer
            yield ComparedSetting(key, wanted, found, f"{name}.{place}", place in stated, binding)

    predictors = own.size("nextn_predict_layers") or 0
    yield from compared("num_hidden_layers", (config.layers or 0) + predictors, "block_count")
    for place, keys in _COPIED.items():
        key = next((each for each in keys if each in table), keys[0])
        yield from compared(key, table.get(key), place)
    if not config.has_router:
        yield from compared("intermediate_size", config.size("intermediate_size"), "feed_forward_length")
    yield from compared("max_position_embeddings", config.size("max_position_embeddings"), "context_length", False)
    window = config.sliding_window if table.get("use_sliding_window") is not False else None
    if table.get("sliding_window_pattern") != 1:  # the converter keeps the window only where llama.cpp has one
        yield from compared("sliding_window", window, "attention.sliding_window", name in (*_WINDOW_PERIODS, "phi3"))
    if window and name in _WINDOW_PERIODS and config.layer_type(0):
        place, layers = "attention.sliding_window_pattern", range(config.layers or 0)
        pattern = stated.get(place, _WINDOW_PERIODS[name])
        found = [bool((at + 1) % pattern) for at in layers] if isinstance(pattern, int) and pattern else pattern
        wanted = [config.layer_type(at) == "sliding_attention" for at in layers]
        yield ComparedSetting("layer_types", wanted, found, f"{name}.{place}", place in stated, place in stated)
    if name == "gpt2":
        return

    kind, fraction = (
        rope.get("rope_type"),
        rope.get("partial_rotary_factor", 0.25 if "linear_key_head_dim" in table else 1),
    )
    dims = int((config.head_dim or 0) * fraction)
    yield from compared("partial_rotary_factor" if fraction != 1 else "head_dim", dims or None, "rope.dimension_count")
    usual = 1e6 if table.get("model_type") in ("gemma3", "gemma3_text", "mixtral") else 1e4
    yield from compared("rope_theta", rope.get("rope_theta", usual), "rope.freq_base")
    if name == "gemma3":
        yield from compared("rope_local_base_freq", rope.get("rope_local_base_freq", 1e4), "rope.freq_base_swa")
    scaled, trained = kind in ("linear", "yarn"), rope.get("original_max_position_embeddings")
    if scaled or stated.get("rope.scaling.type") != "none":
        yield from compared("rope_scaling.factor", rope.get("factor") if scaled else 1.0, "rope.scaling.factor")
    if scaled:
        yield from compared("rope_scaling.rope_type", kind, "rope.scaling.type")
    if kind in ("yarn", "longrope"):
        key = "rope_scaling.original_max_position_embeddings"
        yield from compared(key, trained, "rope.scaling.original_context_length")
    if kind == "longrope" and trained and (longest := config.size("max_position_embeddings")):
        gain = math.sqrt(1 + math.log(max(longest / trained, 1)) / math.log(trained))
        yield from compared("rope_scaling.attention_factor", gain, "rope.scaling.attn_factor")
    if kind not in (None, "linear", "yarn", "longrope", "llama3"):
        yield from compared("rope_scaling.rope_type", kind, "rope.scaling.type", False)
    if isinstance(sections := rope.get("mrope_section"), list):
        yield from compared("rope_scaling.mrope_section", [*sections, 0, 0, 0][:4], "rope.dimension_sections")
    for key, tensor, factors in (
        ("rope_scaling", "rope_freqs.weight", _llama3_factors(rope, dims) if kind == "llama3" else None),
        ("rope_scaling.long_factor", "rope_factors_long.weight", rope.get("long_factor")),
        ("rope_scaling.short_factor", "rope_factors_short.weight", rope.get("short_factor")),
    ):
        if (weight := converted.weights.get(tensor)) or factors:
            yield ComparedSetting(key, factors, weight and weight.read().tolist(), tensor, weight is not None)


def _llama3_factors(rope: Mapping[str, Any], dims: int) -> Any:
    """Return what Llama 3 divides each frequency by: 1 for the fast ones, its factor for the slow, a blend between."""
    wavelengths = 2 * math.pi * rope.get("rope_theta", 1e4) ** (np.arange(0, dims, 2) / dims)
    turns = rope.get("original_max_position_embeddings", 8192) / wavelengths
    low, high = rope.get("low_freq_factor", 1.0), rope.get("high_freq_factor", 4.0)
    kept = np.clip((turns - low) / (high - low), 0, 1) if high != low else turns > low
    return (1 / (kept + (1 - kept) / rope.get("factor", 8.0))).tolist()


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(b, dict) and b.keys() == {"__float__"} and isinstance(a, float):  # a tagged infinity
        return bool(b["__float__"] == json.dumps(a))
    if isinstance(a, int | float) and isinstance(b, int | float) and float in (type(a), type(b)):
        return math.isclose(a, b, rel_tol=SAME_NUMBER)
    return bool(a == b)


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return clipped(f"[{', '.join(map(_shown, value))}]", 60)
    return f"{value:.7g}" if isinstance(value, float) else clipped(json.dumps(value, ensure_ascii=False), 60)
