"""Names the tensors of a file that groups its layers by their kind of cache and gives no numbers, as llama.cpp does."""

import math
from dataclasses import replace

from cacheoracle.align.names import same_stage
from cacheoracle.align.options import ReadOptions
from cacheoracle.errors import CacheOracleError
from cacheoracle.tensors.dump import Dump, Tensor
from cacheoracle.tensors.names import ROLES, STAGES
from cacheoracle.tensors.views import Rows


def number_layers(dump: Dump, other: Dump, options: ReadOptions) -> Dump:
    """Give each such tensor the name of its counterpart in the other dump."""
    grouped = [tensor for tensor in dump.tensors if tensor.hints.layer_group is not None]
    if not grouped or any(tensor.hints.layer_group is not None for tensor in other.tensors):
        return dump
    trunk = [tensor for tensor in Dump("", same_stage(grouped[0], other)).ordered() if tensor.key.in_trunk]
    if not trunk:
        return dump
    notes = list(dump.notes)
    numbers = _numbers(grouped, trunk, dump, other, notes) if options.layer_map is None else {}
    by_layer: dict[int | None, list[Tensor]] = {}
    for tensor in trunk:
        by_layer.setdefault(tensor.layer, []).append(tensor)
    tensors = [tensor for tensor in dump.tensors if tensor.hints.layer_group is None]
    for tensor in grouped:
        layer = numbers.get(tensor.layer, tensor.layer)
        numbered = replace(tensor, name=f"layers.{layer}.{tensor.key.part}").with_hints(spelling=tensor.name)
        tensors += _named_like(numbered, by_layer.get(layer, []), notes)
    tokens = dump.tokens
    if tokens and other.tokens and trunk[0].stage not in (None, STAGES[0]):
        tokens = tokens[: len(other.tokens)]  # the file also lists what was decoded after the prompt
    return replace(dump, tensors=tensors, tokens=tokens, notes=notes)


def _numbers(
    grouped: list[Tensor], trunk: list[Tensor], dump: Dump, other: Dump, notes: list[str]
) -> dict[int | None, int]:
    """Full attention comes first, then sliding windows, then recurrent states. Each group is in the model's order."""
    groups: dict[tuple[bool, int | None], set[int]] = {}
    for tensor in grouped:
        groups.setdefault((tensor.role is None, tensor.hints.layer_group), set()).add(tensor.layer or 0)
    if len(groups) == 1:
        return {}
    attention = sorted({tensor.layer or 0 for tensor in trunk if tensor.role})
    expected = [attention]
    if sum(not recurrent for recurrent, _ in groups) > 1:
        sliding = _sliding_layers(other, [tensor for tensor in trunk if tensor.role])
        expected = [[layer for layer in attention if (layer in sliding) == wanted] for wanted in (False, True)]
    if any(recurrent for recurrent, _ in groups):
        expected.append(sorted({tensor.layer or 0 for tensor in trunk if tensor.role is None}))
    found = [sorted(groups[key]) for key in sorted(groups)]
    found_sizes, expected_sizes = (" and ".join(str(len(group)) for group in side) for side in (found, expected))
    if found_sizes != expected_sizes:
        raise CacheOracleError(
            f"{dump.label} holds its layers in groups of {found_sizes}, by their kind of cache and without numbers, "
            f"but those of {other.label} fall in groups of {expected_sizes}. List the model's number for each layer, "
            "in the file's order, with --layer-map, as in --layer-map 5,11,0-4,6-10."
        )
    order = [layer for group in expected for layer in group]
    notes.append(f"The layers of {dump.label} were taken to be {', '.join(map(str, order))}.")
    return dict(zip((layer for group in found for layer in group), order, strict=True))


def _named_like(tensor: Tensor, layer: list[Tensor], notes: list[str]) -> list[Tensor]:
    """Return the tensor under its counterpart's name. `layer` lists the other dump's tensors of the same layer."""
    if tensor.role is None:  # a layer's states are told apart by size, or else by their order
        alike = [each for each in layer if each.role is None and each.size == tensor.size and each.shape[1:]]
        return [replace(tensor, name=alike[0 if tensor.key.part == "conv" else -1].name) if alike else tensor]
    # In a list of caches, the first keys and values are attention's own.
    names = (each.name for each in layer if each.key.is_kv and each.role == tensor.role)
    return (
        split_latent(replace(tensor, name=next(names, tensor.name)), layer, notes)
        if tensor.key.part in ROLES
        else [tensor]
    )


def split_latent(tensor: Tensor, layer: list[Tensor], notes: list[str]) -> list[Tensor]:
    """With latent attention an engine may keep one row, where mlx-lm has the latent as keys and the rest as values."""
    first = {each.role: each for each in reversed(layer) if each.key.is_kv and each.shape}
    keys, rest, width = first.get("keys"), first.get("values"), tensor.shape[-1]
    latent = keys.shape[-1] if keys and math.prod(keys.shape[:-2]) == 1 else None
    if not (tensor.role == "keys" and keys and rest and latent and latent + rest.shape[-1] == width):
        return [tensor]
    notes.append(
        f"Each latent row of {tensor.hints.engine} was split into keys of {latent} and values of {width - latent}."
    )
    spans = (keys, (0, latent)), (rest, (latent, width))
    return [tensor.viewed(Rows(tensor.data, len(tensor.shape) - 1, [span]), name=part.name) for part, span in spans]


def _sliding_layers(dump: Dump, tensors: list[Tensor]) -> set[int]:
    """A layer slides if its state has a ring's size, else if the config says so, else if it has fewer rows."""
    layers, config = {tensor.layer or 0 for tensor in tensors}, dump.model_config
    if rings := {layer for layer in layers if window_of(dump, layer, from_config=False)}:
        return rings
    if config.layer_type(0):
        return {layer for layer in layers if "sliding" in str(config.layer_type(layer))}
    rows = {tensor.layer or 0: tensor.shape[axis] for tensor in tensors if (axis := tensor.position_axis) is not None}
    return {layer for layer, count in rows.items() if count < max(rows.values())}


def window_of(dump: Dump, layer: int, from_config: bool = True) -> int | None:
    sizes = (state.get(f"layers.{layer}.max_size") for state in dump.state.values())
    default = dump.model_config.sliding_window if from_config else None
    return next((size for size in sizes if type(size) is int and size > 0), default)
