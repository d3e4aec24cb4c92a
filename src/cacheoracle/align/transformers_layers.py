"""Gives the recurrent and latent layers of a saved transformers cache the names and axes that they have in a dump."""

import re
from dataclasses import replace

from cacheoracle.formats.torch.layout import StoredLayout
from cacheoracle.tensors.dtypes import Array
from cacheoracle.tensors.dump import Dump, Tensor
from cacheoracle.tensors.views import RowMapped, Rows, Transposed

_STATE = re.compile(r"(conv|recurrent)_states\.([0-9]{1,4})")


def as_dump_layers(dump: Dump, other: Dump) -> Dump:
    """Two saved transformers caches are alike already, so they stay as they are."""
    if not any(map(_is_saved_layer, dump.tensors)) or any(map(_is_saved_layer, other.tensors)):
        return dump
    layout = StoredLayout.of(other.config or dump.config)
    layers: dict[tuple[str | None, int | None], list[Tensor]] = {}
    for tensor in filter(_is_saved_layer, dump.tensors):
        layers.setdefault((tensor.stage, tensor.layer), []).append(tensor)
    kept = [tensor for tensor in dump.tensors if not _is_saved_layer(tensor)]
    converted = [tensor for tensors in layers.values() for tensor in _converted(tensors, layout)]
    if set(converted) <= set(dump.tensors):
        return dump
    note = f"The recurrent or latent layers of {dump.label} were reordered from transformers' layout to a dump's."
    return replace(dump, tensors=[*kept, *converted], notes=[*dump.notes, note])


def _is_saved_layer(tensor: Tensor) -> bool:
    return tensor.hints.engine == "transformers" and tensor.layer is not None


def _converted(tensors: list[Tensor], layout: StoredLayout) -> list[Tensor]:
    found = {tensor: match for tensor in tensors if (match := _STATE.fullmatch(tensor.key.part))}
    states = sorted(found, key=lambda tensor: (found[tensor][1], int(found[tensor][2])))  # convolutions come first
    others = [tensor for tensor in tensors if tensor not in found]
    if layout.split_rotary_pairs:
        others = [_with_pairs_joined(tensor) if tensor.role == "values" else tensor for tensor in others]
    is_hybrid = bool(states) and any(tensor.role for tensor in others)
    if is_hybrid:
        others = [replace(tensor, name=f"layers.{tensor.layer}.1.{tensor.key.part}") for tensor in others]
    for slot, state in enumerate(states):
        name = f"layers.{state.layer}.{'0.' if is_hybrid else ''}state.{slot}"
        if found[state][1] == "conv" and len(state.shape) == 3 and state.shape[2]:
            state = state.viewed(Transposed(Rows(state.data, 2, [(1, state.shape[2])]), (0, 2, 1)))
        elif layout.key_major_state and len(state.shape) == 4:
            state = state.viewed(Transposed(state.data, (0, 1, 3, 2)))
        others.append(replace(state, name=name, group="recurrent"))
    return others


def _with_pairs_joined(tensor: Tensor) -> Tensor:
    def join(rows: Array) -> Array:
        return rows.reshape(*rows.shape[:-1], 2, rows.shape[-1] // 2).swapaxes(-1, -2).reshape(rows.shape)

    if not tensor.shape or tensor.shape[-1] % 2:
        return tensor
    return tensor.viewed(RowMapped(tensor.data, join, tensor.dtype, tensor.shape[-1]))
