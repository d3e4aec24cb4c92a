"""Read transformers' cache layers, and give their tensors the names and axes that mlx-lm's have."""

import copy
from collections.abc import Mapping
from typing import Any

import torch

from cacheoracle.errors import CacheOracleError
from cacheoracle.formats.torch.layout import StoredLayout
from cacheoracle.reference.entries import copy_entry
from cacheoracle.reference.logical import LogicalState, Part, first_rows
from cacheoracle.tensors.dump import State
from cacheoracle.tensors.positions import Positions

_ATTENTION_FIELDS = ("keys", "values", "is_initialized", "cumulative_length")
_NO_CONFIG = (
    "Without the model's config, recurrent state keeps transformers' order of axes. If the model has linear attention, "
    "as Qwen3-Next has, pass config=model.config."
)


class LayerHalf:
    """A layer with both recurrent state and attention is two entries, because each has its own policy."""

    def __init__(self, layer: Any, group: str) -> None:
        self.layer, self.group = layer, group

    @property
    def state(self) -> Any:
        return self.layer


def entries_of(cache: Any, config: Mapping[str, Any] | None) -> list[Any]:
    """Return an entry for each layer of a transformers `Cache`. They share its tensors, and leave it unchanged."""
    if hasattr(cache, "linear_cache") or not hasattr(cache, "layers"):
        raise CacheOracleError(
            f"A {type(cache).__name__} keeps its state outside a list of `layers`, so it cannot be read. "
            "Save its tensors with torch.save or cacheoracle.Recorder."
        )
    entries: list[Any] = []
    for layer in map(copy.copy, cache.layers):
        layer.stored_layout = None if config is None else StoredLayout.of(config)
        has_both = hasattr(layer, "conv_states") and hasattr(layer, "keys")
        entries.append([LayerHalf(layer, "recurrent"), LayerHalf(layer, "attention")] if has_both else layer)
    return entries


def writable_layer(entry: Any) -> Any:
    """Return the entry as the layer that the next forward writes to.

    transformers updates recurrent state in place, which would reach every snapshot that holds a view of it. So that
    state is cloned first. Keys and values need no clone, because each forward concatenates them anew.
    """
    layer = entry
    if isinstance(entry, list):
        recurrent, attention = entry
        layer = recurrent.layer
        vars(layer).update({name: value for name, value in vars(attention.layer).items() if name in _ATTENTION_FIELDS})
        attention.layer = layer
    for name, value in vars(layer).items():
        if name not in ("keys", "values"):
            vars(layer)[name] = copy_entry(value, torch.clone)
    if type(layer).__name__ == "DynamicSlidingWindowLayer":
        # It drops its old rows before the forward and not after it, and so holds the rows that mlx-lm's ring does.
        layer.activate_past_recording()
        if layer.get_seq_length() >= layer.sliding_window:
            layer.crop(0)
    return layer


def logical_state(entry: Any) -> LogicalState:
    layer, group = (entry.layer, entry.group) if isinstance(entry, LayerHalf) else (entry, None)
    if "Quantized" in type(layer).__name__ or not (hasattr(layer, "conv_states") or hasattr(layer, "keys")):
        raise CacheOracleError(f"A {type(layer).__name__} is no cache layer that can be read. Use a DynamicCache.")
    layout = getattr(layer, "stored_layout", None)
    if group == "attention" or not hasattr(layer, "conv_states"):
        return _attention(layer, layout)
    return _recurrent(layer, layout)


def _attention(layer: Any, layout: StoredLayout | None) -> LogicalState:
    if layer.keys is None or not (offset := int(layer.get_seq_length())):
        return LogicalState("attention", {}, {})
    keys, values = layer.keys, layer.values
    if layout and layout.split_rotary_pairs:
        values = values.unflatten(-1, (2, -1)).transpose(-1, -2).flatten(-2)
    rows = min(offset, keys.shape[-2])  # a static layer's buffer has unused rows, and a sliding one has dropped some
    positions = Positions.starting_at(offset - rows)
    parts = {
        "keys": first_rows(keys, rows, positions=positions),
        "values": first_rows(values, rows, positions=positions),
    }
    for field in ("compressed_states", "compression_tails"):
        parts |= {f"{field}.{name}": Part(array) for name, array in getattr(layer, field, {}).items()}
    state: State = {"offset": offset}
    if layer.is_sliding:
        state["max_size"] = layer.get_max_length()
    return LogicalState("attention", parts, state)


def _recurrent(layer: Any, layout: StoredLayout | None) -> LogicalState:
    """Number the convolution windows first, then the recurrent states."""
    # A window is stored as [batch, channel, kernel]. No later token reads its oldest column.
    windows = [window[..., 1:].transpose(1, 2) for window in layer.conv_states.values() if window is not None]
    states = [state for state in layer.recurrent_states.values() if state is not None]
    if layout and layout.key_major_state:
        states = [state.transpose(-1, -2) for state in states]
    parts = {f"state.{slot}": Part(array) for slot, array in enumerate([*windows, *states])}
    in_doubt = layout is None and any(state.ndim == 4 for state in states)
    return LogicalState("recurrent", parts, {}, _NO_CONFIG if in_doubt else None)
