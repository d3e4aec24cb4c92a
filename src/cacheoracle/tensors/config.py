"""Reads a model's config.json. It comes from outside, so an entry that makes no sense counts as absent."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

_EXPERT_COUNT = re.compile(r"(moe_)?(n|num)_(local_|routed_)?experts?")
_EXPERT_MODELS = re.compile(r"moe|[mh]ixtral|dbrx")  # their configs may leave the number of experts at its default
_TOP_K = "num_experts_per_tok", "num_experts_per_token", "moe_topk", "moe_top_k", "top_k_experts", "experts_per_token"
_ROTARY_FRACTIONS = "partial_rotary_factor", "rotary_pct", "rope_pct"


class RopeSettings(NamedTuple):
    base: float
    scaling: dict[str, Any]  # as in `rope_scaling`


def positive(value: object) -> float | None:
    """Return a config's entry if it is a positive number of a sensible size."""
    return float(value) if isinstance(value, int | float) and 1e-30 < value < 1e30 else None


class ModelConfig:
    """This holds the language model's settings. Entries of `text_config` take the place of the outer ones."""

    def __init__(self, config: Mapping[str, Any] | None = None) -> None:
        inner = (config or {}).get("text_config")
        self.table: dict[str, Any] = {**(config or {}), **(inner if isinstance(inner, Mapping) else {})}
        self.layers = self.size("num_hidden_layers", "n_layer", "n_layers", "num_layers")
        self.vocab_size = self.size("vocab_size")
        self.hidden_size = self.size("hidden_size", "n_embd", "d_model")
        self.query_heads = self.size("num_attention_heads", "n_head", "n_heads")
        self.kv_heads = self.size("num_key_value_heads") or self.query_heads
        even_share = self.hidden_size // self.query_heads if self.hidden_size and self.query_heads else None
        self.head_dim = self.size("head_dim") or even_share
        self.sliding_window = self.size("sliding_window")
        self.experts_per_token = self.size(*_TOP_K)

    def size(self, *keys: str) -> int | None:
        """Return the first of these entries that is a positive whole number."""
        return next((value for key in keys if type(value := self.table.get(key)) is int and value > 0), None)

    def number(self, *keys: str) -> float | None:
        """Return the first of these entries that is a positive number."""
        return next(filter(None, (positive(self.table.get(key)) for key in keys)), None)

    @property
    def has_router(self) -> bool:
        """Return whether the model chooses among several experts."""
        counts = (value for key, value in self.table.items() if _EXPERT_COUNT.fullmatch(key))
        listed = (count for value in counts for count in (value if isinstance(value, list) else [value]))
        if stated := [positive(count) or 0 for count in listed if count is not None]:
            return max(stated) > 1
        return bool(self.experts_per_token or _EXPERT_MODELS.search(str(self.table.get("model_type"))))

    @property
    def kv_geometry(self) -> tuple[int, int] | None:
        """Return the heads and the head size of the cache, where keys and values have the same in every layer."""
        if self.size("kv_lora_rank", "v_head_dim", "global_head_dim") or not (self.kv_heads and self.head_dim):
            return None
        return self.kv_heads, self.head_dim

    def layer_type(self, layer: int | None) -> str | None:
        """Return a layer's kind, such as "sliding_attention", where the config gives its layers different kinds."""
        types, period = self.table.get("layer_types"), self.size("sliding_window_pattern")
        if layer is not None and isinstance(types, list) and layer < len(types):
            return str(types[layer])
        if layer is not None and period:
            return "sliding_attention" if (layer + 1) % period else "full_attention"
        return None

    def ropes(self, layer: int | None) -> list[RopeSettings]:
        """Return every rotation that the config names. The one that it gives this layer comes first."""
        tables = (self.table.get(key) for key in ("rope_parameters", "rope_scaling"))
        table = next((each for each in tables if isinstance(each, dict)), {})
        default = self.number("rope_theta", "rotary_emb_base")
        by_type = {key: each for key, each in table.items() if isinstance(each, dict)} or {"full_attention": table}
        if local := self.number("rope_local_base_freq"):
            by_type.setdefault("sliding_attention", {"rope_theta": local})
        own = self.layer_type(layer) or "full_attention"
        ordered = [by_type[key] for key in sorted(by_type, key=lambda key: key != own)]
        named = (RopeSettings(positive(each.get("rope_theta")) or default or 0, each) for each in ordered)
        ropes = [rope for rope in named if rope.base > 1]
        if recorded := self.recorded_rope(layer):
            base, scale = positive(recorded.get("base")) or default or 1e4, positive(recorded.get("scale")) or 1.0
            linear = {"type": "linear", "factor": 1 / scale} if scale != 1 else {}
            ropes.append(RopeSettings(max(base, 2), recorded | linear))
        return ropes

    def rotates(self, layer: int | None) -> bool:
        """Return False where the config, or our own dump, says that this layer applies no RoPE."""
        flags, interval = self.table.get("no_rope_layers"), self.size("no_rope_layer_interval")
        if layer is None or self.recorded_rope(layer).get("dims"):
            return True
        if isinstance(flags, list) and layer < len(flags):
            return bool(flags[layer])  # despite its name, the list has 1 for the layers that rotate
        return not (interval and (layer + 1) % interval == 0)

    def routes_before(self, layer: int | None) -> bool:
        """Return whether a router may come before this layer. Many expert models begin with dense layers."""
        dense = self.size("first_k_dense_replace", "num_dense_layers") or 0
        return self.has_router and (layer is None or layer > dense)

    def recorded_rope(self, layer: int | None) -> dict[str, Any]:
        """Return the rotation that the loaded model had in this layer. Only our own dumps record it."""
        entries = self.table.get("cacheoracle_rope")
        for entry in entries if isinstance(entries, list) else ():
            if isinstance(entry, dict) and isinstance(layers := entry.get("layers"), list) and layer in layers:
                return entry
        return {}

    def rotary_span(self, dims: int, layer: int | None) -> tuple[int, int] | None:
        """Return the range of the rotary dims in a head of size `dims`, where the config states one."""
        nested = ModelConfig(table) if isinstance(table := self.table.get("rope_parameters"), dict) else self
        fraction = self.number(*_ROTARY_FRACTIONS) or nested.number(*_ROTARY_FRACTIONS) or 0
        trailing = int(self.number("qk_rope_head_dim") or 0)
        stated = positive(self.recorded_rope(layer).get("dims")) or self.number("rotary_dim")
        width = trailing or int(stated or dims * fraction + 1e-6)
        if not 2 <= width <= dims or width % 2:
            return None
        return (dims - width, dims) if trailing else (0, width)
