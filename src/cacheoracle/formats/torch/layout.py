"""Say where transformers stores a cache's tensors otherwise than a dump does. Only the model's config tells."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from cacheoracle.tensors.config import ModelConfig

_DELTA_RULE_KEYS = ("linear_key_head_dim", "linear_head_dim", "linear_attn_config")
# These call `apply_rotary_pos_emb_interleave` in transformers 5.27, unless `rope_interleave` is false.
_INTERLEAVED = """axk1 axk2 bailing_hybrid deepseek_v3 deepseek_v32 dots3_note glm4_moe_lite glm_moe_dsa hy_v4 kimi_k2
longcat_flash mistral4 mistral_large4 youtu""".split()  # noqa: SIM905


class StoredLayout(NamedTuple):
    key_major_state: bool  # a delta rule's state is [batch, head, key, value], and a dump's is [..., value, key]
    split_rotary_pairs: bool  # latent attention moves the even rotary dims before the odd ones

    @classmethod
    def of(cls, config: Mapping[str, Any] | None) -> "StoredLayout":
        table = ModelConfig(config).table
        interleaved = table.get("rope_interleave", table.get("model_type") in _INTERLEAVED)
        return cls(any(map(table.get, _DELTA_RULE_KEYS)), bool(table.get("kv_lora_rank") and interleaved))
