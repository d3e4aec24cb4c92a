"""An engine that ignores a key of config.json, and which keys bear on each cause."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from cacheoracle.causes import kinds
from cacheoracle.mistakes.mistake import Mistake, Model

# The first pattern that is found in a key gives the cause of an engine that ignores it.
KEY_PATTERNS = {
    kinds.NORM_EPS: r"eps(ilon)?$",
    kinds.SOFTCAP: r"soft_?cap",
    kinds.ROPE_PAIRING: r"partial_rotary|rotary_(pct|dim)|rope_(pct|traditional|interleave)",
    kinds.ROPE_MISSING: r"no_?rope|use_nope",
    kinds.ROPE_FREQUENCY: r"rope_(theta|scaling|parameters|local|base)|rotary_emb_base",
    kinds.ATTENTION_MASK: r"window|attention_chunk|^layer_types$",
    kinds.SCORE_SCALE: r"query_pre_attn|attention_multiplier|attn_(scale|temperature)|scale_attn|mup_attn",
    kinds.EXPERT_WEIGHTS: r"topk|top_k|_per_tok|routed_scal|scor(e|ing)_func|^n_group$|expert_bias|router",
    kinds.ACTIVATION: r"hidden_act|activation|swiglu|gegelu",
    kinds.SCALE_FACTOR: r"multiplier|logits?_scal|scale_(emb|depth)|dim_model_base|_scale$",
    kinds.STEP_SKIPPED: r"qk_?(layer)?_?norm|post_norm|clip_qkv|normalize_qk",
    kinds.BIAS_DROPPED: r"bias$",
    kinds.WEIGHT_SWAP: r"tie_word",
    kinds.RESIDUAL_SOURCE: r"parallel",
}
# Keys that decide the weights' shapes, or that no forward pass reads.
_IRRELEVANT = re.compile(
    r"size|dim|num_|^n_|layers|heads|rank|width|_ids?$|type$|^_|architectures|version|dropout|pdrop|initializer|cache|"
    r"quantiz|auto_map|pretraining|output_|loss|experts|_config$"
)
_NO_CAP = 1e9


def cause_of(key: str) -> str | None:
    return next((cause for cause, pattern in KEY_PATTERNS.items() if re.search(pattern, key)), None)


def keys_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the language model's settings by their paths in the config."""
    found = {key: value for key, value in config.items() if value is not None}
    for table in ("text_config", "ffn_config", "attn_config", "rope_scaling", "rope_parameters"):
        if isinstance(config.get(table), dict):
            found |= {f"{table}.{path}": value for path, value in keys_of(config[table]).items()}
    return found


def mistakes(model: Model) -> Iterator[Mistake]:
    for path, value in keys_of(model.raw_config).items():
        key = path.rpartition(".")[2]
        if cause_of(key) is None and _IRRELEVANT.search(key):
            continue
        cause = cause_of(key) or cause_of(path)
        for other in _other_values(key, cause, value):
            if change := model.with_config({path: other}):
                effect = "its default" if other is None else "no cap" if other == _NO_CAP else json.dumps(other)
                text = f"ignores {key} in config.json, and acts as with {effect}"
                yield Mistake(
                    cause or kinds.CONFIG_KEY, text, config=change, config_key=path, config_value=value, by_layer=False
                )


def _other_values(key: str, cause: str | None, value: Any) -> list[Any]:
    """Return what a port may assume in place of a value. None stands for the library's default."""
    if isinstance(value, bool):
        return [not value]
    others: list[Any] = [None]
    if cause == kinds.SOFTCAP:
        others = [_NO_CAP]
    elif cause in (kinds.SCALE_FACTOR, kinds.SCORE_SCALE, kinds.EXPERT_WEIGHTS) and isinstance(value, float):
        others = [1.0, None]
    elif re.search("_per_tok|top_?k$", key) and isinstance(value, int):
        others = [count for count in dict.fromkeys((value + 1, value - 1, 1, 2 * value)) if count > 0]
    elif value in ("softmax", "sigmoid"):
        others = ["softmax", "sigmoid"]
    elif key == "n_group":
        others = [1]
    return [other for other in others if other != value]
