"""What llama.cpp's converter does to the weights of each architecture."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import gguf
import numpy as np

from cacheoracle.causes import kinds
from cacheoracle.errors import CacheOracleError
from cacheoracle.formats.limits import MOST_LAYERS
from cacheoracle.tensors.config import ModelConfig
from cacheoracle.tensors.dtypes import Array
from cacheoracle.text import some
from cacheoracle.weights.checkpoint import Checkpoint, StoredWeight, short_name
from cacheoracle.weights.orders import paired_halves
from cacheoracle.weights.pairs import (
    DISPENSABLE,
    ConverterStep,
    Join,
    WeightPair,
    WeightPairing,
    matched,
    only,
    stepped,
)


class GgufArchitecture(NamedTuple):
    model_types: tuple[str, ...]
    pairs_halves: bool = False  # llama.cpp rotates neighbouring dims, where the original rotates a head's halves
    adds_one: bool = False  # the original multiplies by 1 + w, and llama.cpp by w
    tiles_values: bool = False  # llama.cpp broadcasts linear attention's key heads by tiling, not by repeating
    transposes: bool = False  # the original stores [in, out]


ARCHITECTURES = {
    "llama": GgufArchitecture(("llama", "mistral", "mixtral"), pairs_halves=True),
    "granite": GgufArchitecture(("granite",), pairs_halves=True),
    "gemma": GgufArchitecture(("gemma",), adds_one=True),
    "gemma2": GgufArchitecture(("gemma2",), adds_one=True),
    "gemma3": GgufArchitecture(("gemma3", "gemma3_text"), adds_one=True),
    "gpt2": GgufArchitecture(("gpt2",), transposes=True),
    "olmo2": GgufArchitecture(("olmo2",)),
    "phi3": GgufArchitecture(("phi3",)),
    "qwen2": GgufArchitecture(("qwen2",)),
    "qwen2moe": GgufArchitecture(("qwen2_moe",)),
    "qwen3": GgufArchitecture(("qwen3",)),
    "qwen3moe": GgufArchitecture(("qwen3_moe",)),
    "qwen3next": GgufArchitecture(("qwen3_next",), adds_one=True),
    "qwen35": GgufArchitecture(("qwen3_5", "qwen3_5_text"), adds_one=True, tiles_values=True),
    "qwen35moe": GgufArchitecture(("qwen3_5_moe", "qwen3_5_moe_text"), adds_one=True, tiles_values=True),
}
# These tensors hold settings, and are compared with those.
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
_FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
_EXPERTS = {"w1": "gate", "w2": "down", "w3": "up", "gate_proj": "gate", "down_proj": "down", "up_proj": "up"}
_MTP = {"fc": "eh_proj", "pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm", "norm": "shared_head.norm"}


def pair_gguf(converted: Checkpoint, original: Checkpoint) -> WeightPairing:
    conventions = _Conventions(converted, original)
    pairs: dict[str, WeightPair] = {}
    experts: dict[str, dict[int, StoredWeight]] = {}
    for weight in original.weights.values():
        name = conventions.usual_name(weight.name)
        if found := re.fullmatch(
            r"layers\.(\d+)\.\w+\.experts\.(\d{1,9})\.(w[123]|(?:gate|up|down)_proj)\.weight", name
        ):
            experts.setdefault(f"blk.{found[1]}.ffn_{_EXPERTS[found[3]]}_exps.weight", {})[int(found[2])] = weight
        else:
            pairs |= {pair.name: pair for pair in conventions.pairs(name, weight)}
    for name, members in experts.items():
        pairs[name] = WeightPair(name, tuple(members[at] for at in sorted(members)), np.stack)
    for name in converted.weights.keys() - pairs.keys():
        module = name.split(".")[-2] if name.count(".") == 3 else ""
        parts = [name.replace(module, part) for part in _FUSED.get(module, ())]
        if parts and all(part in pairs for part in parts):
            pairs[name] = _fused(name, [pairs.pop(part) for part in parts], 1 if module.endswith("exps") else 0)
    weights = {name: weight for name, weight in converted.weights.items() if name not in ROPE_TENSORS}
    return matched(list(pairs.values()), weights, original, "output.weight")


class _Conventions:
    def __init__(self, converted: Checkpoint, original: Checkpoint) -> None:
        self.original, self.config = original, ModelConfig(original.settings)
        name, model_type = str(converted.settings.get("general.architecture")), original.settings.get("model_type")
        number = next((key for key, value in gguf.MODEL_ARCH_NAMES.items() if value == name), None)
        if name not in ARCHITECTURES or number is None or model_type not in ARCHITECTURES[name].model_types:
            raise CacheOracleError(
                f"{converted.path} has the architecture {name:.40}, and the original is a {model_type!s:.40} model. "
                "The conventions of that conversion are unknown, so nothing was judged. If --model is right, test the "
                f"engine with `cacheoracle check`. Known architectures: {', '.join(ARCHITECTURES)}."
            )
        self.architecture, self.layers = ARCHITECTURES[name], self.config.layers or 0
        if not 0 < self.layers <= MOST_LAYERS:
            raise CacheOracleError(
                f"{original.path / 'config.json'} needs num_hidden_layers, of at most {MOST_LAYERS:,}. Restore it."
            )
        predictors = {found[1] for key in original.weights if (found := re.search(r"mtp\.layers\.(\d+)", key))}
        self.names = gguf.get_tensor_name_map(number, self.layers + len(predictors))
        # mlx-lm adds the 1 itself as it converts linear attention, whose convolutions it also turns.
        self.has_one = any("conv1d" in key and each.shape[-1:] == (1,) for key, each in original.weights.items())

    def usual_name(self, name: str) -> str:
        """Return the name without wrappers. The layers that predict further tokens follow the model's own."""
        name = short_name(name).replace(".dt_bias", ".dt_proj.bias")
        if found := re.fullmatch(r"mtp\.layers\.(\d{1,9})\.(.*)", name):
            return f"layers.{self.layers + int(found[1])}.{found[2]}"
        if (found := re.fullmatch(r"mtp\.(\w+)\.weight", name)) and found[1] in _MTP:
            return f"layers.{self.layers}.{_MTP[found[1]]}.weight"
        return name

    def pairs(self, name: str, weight: StoredWeight) -> Iterator[WeightPair]:
        block = "blk." + name.split(".")[1] if name.startswith("layers.") else ""
        if found := re.search(r"\.(?:experts|switch_mlp)\.(gate_up|gate|up|down)_proj(\.weight)?$", name):
            halves = found[1].split("_")
            for at, half in enumerate(halves):
                yield WeightPair(f"{block}.ffn_{half}_exps.weight", (weight,), partial(_part, at, len(halves)))
        elif name.endswith(".in_proj_qkvz.weight"):
            keys, values, key_dim, value_dim = self.linear_heads()
            ends = np.cumsum([key_dim, key_dim, values // keys * value_dim])
            rows = [part.ravel() for part in np.split(np.arange(weight.shape[0]).reshape(keys, -1), ends, 1)]
            yield WeightPair(f"{block}.attn_qkv.weight", (weight,), lambda x: x[0][np.concatenate(rows[:3])])
            yield WeightPair(f"{block}.attn_gate.weight", (weight,), lambda x: x[0][rows[3]])
        elif target := self.gguf_name(name, weight):
            squeezed = "conv1d" in name or name.endswith("shared_expert_gate.weight")
            join: Join = (lambda arrays: arrays[0].squeeze()) if squeezed else only
            yield WeightPair(target, (weight,), join, tuple(self.steps(name, weight)))

    def gguf_name(self, name: str, weight: StoredWeight) -> str | None:
        if found := re.fullmatch(rf"layers\.(\d+)\.({'|'.join(_MTP.values())})\.weight", name):
            return f"blk.{found[1]}.nextn.{found[2].replace('.', '_')}.weight"
        for prefix in ("model.", "", "transformer."):
            if mapped := self.names.get_name(prefix + name, try_suffixes=(".weight", ".bias")):
                return str(mapped)
        if DISPENSABLE.search(weight.name):
            return None
        raise CacheOracleError(
            f"{self.original.path} has {weight.name}, whose place in a GGUF file is unknown, so nothing was judged. "
            "Give the checkpoint that was converted, with transformers' names."
        )

    def steps(self, name: str, weight: StoredWeight) -> Iterator[ConverterStep]:
        architecture, module = self.architecture, name.removesuffix(".weight").removesuffix(".bias").split(".")[-1]
        if architecture.pairs_halves and module in ("q_proj", "k_proj"):
            heads = self.config.query_heads if module == "q_proj" else self.config.kv_heads
            if not heads or weight.shape[0] % (2 * heads):
                raise self.misfit(weight.name, ["num_attention_heads", "num_key_value_heads"])
            order = paired_halves(weight.shape[0], heads)
            yield ConverterStep(f"the permutation for {heads} heads", kinds.WEIGHT_LAYOUT, lambda x: x[order])
        is_norm = name.endswith("norm.weight") and not name.endswith("linear_attn.norm.weight")
        if architecture.adds_one and is_norm and not self.has_one:
            yield ConverterStep("the addition of 1", kinds.NORM_GAIN, lambda x: x + 1, lambda x: x - 1)
        if architecture.transposes and module in ("c_attn", "c_proj", "c_fc") and len(weight.shape) == 2:
            yield ConverterStep("the transposition", kinds.WEIGHT_LAYOUT, np.transpose)
        if architecture.tiles_values and ".linear_attn." in name and module != "norm":
            yield ConverterStep("the reordering of value heads", kinds.WEIGHT_LAYOUT, self.tiling(module, weight))
        if module == "A_log":
            yield ConverterStep("-exp(A_log)", kinds.PARAMETER_CHANGE, lambda x: -np.exp(x), lambda x: np.log(-x))

    def tiling(self, module: str, weight: StoredWeight) -> Callable[[Array], Array]:
        keys, values, _, value_dim = self.linear_heads()
        count = values * (value_dim if module in ("in_proj_qkv", "in_proj_z", "conv1d", "out_proj") else 1)
        axis = 1 if module == "out_proj" else 0
        if (first := weight.shape[axis] - count) < 0:  # the values follow the queries and keys
            raise self.misfit(weight.name, ["linear_num_value_heads", "linear_value_head_dim"])
        tiled = np.arange(count).reshape(keys, values // keys, -1).swapaxes(0, 1).ravel()
        return partial(np.take, indices=np.concatenate([np.arange(first), first + tiled]), axis=axis)

    def linear_heads(self) -> list[int]:
        keys = [f"linear_{key}" for key in ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")]
        sizes = [self.config.size(key) or 0 for key in keys]
        if not all(sizes) or sizes[1] % sizes[0]:
            raise self.misfit("its linear attention", keys)
        return sizes

    def misfit(self, subject: str, keys: list[str]) -> CacheOracleError:
        return CacheOracleError(f"{self.original.path / 'config.json'} does not fit {subject}. Check {some(keys, 4)}.")


def _part(at: int, count: int, arrays: Sequence[Array]) -> Array:
    return np.split(arrays[0], count, axis=-2)[at]


def _fused(name: str, parts: list[WeightPair], axis: int) -> WeightPair:
    """Return the pair of a tensor that holds these parts one after another. Their steps only move values."""
    ends = np.cumsum([len(part.sources) for part in parts])

    def joined(arrays: Sequence[Array]) -> Array:
        own = (arrays[end - len(part.sources) : end] for part, end in zip(parts, ends, strict=True))
        return np.concatenate([part.join(each) for part, each in zip(parts, own, strict=True)], axis)

    def changed(values: Array) -> Array:
        pieces = np.split(values, np.cumsum([part.sources[0].shape[0] for part in parts[:-1]]))
        return np.concatenate([stepped(piece, part.steps) for part, piece in zip(parts, pieces, strict=True)])

    steps = [step._replace(apply=changed) for part in parts for step in part.steps][:1]
    return WeightPair(name, tuple(source for part in parts for source in part.sources), joined, tuple(steps))
