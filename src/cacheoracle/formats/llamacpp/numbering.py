"""The model's own number for each layer of a llama.cpp file, which groups its layers by their kind of memory."""

from dataclasses import replace

from cacheoracle.errors import CacheOracleError
from cacheoracle.formats.sidecars import text_config
from cacheoracle.tensors.dump import Dump, Tensor


def numbered(dump: Dump, other: Dump, theirs: list[Tensor]) -> Dump:
    """Full attention comes first, then sliding windows, then recurrent states; each in the model's order."""
    sections: dict[tuple[bool, int], list[int]] = {}
    for tensor in dump.tensors:
        if tensor.hints.layer_group is not None:
            layers = sections.setdefault((tensor.role is None, tensor.hints.layer_group), [])
            layers += [tensor.layer or 0]
    if len(sections) == 1:
        return dump
    trunk = [tensor for tensor in theirs if tensor.name.startswith("layers.")]
    attention = sorted({tensor.layer or 0 for tensor in trunk if tensor.role})
    sliding = _sliding(other, [tensor for tensor in trunk if tensor.role])
    kinds = [attention]
    if sum(not recurrent for recurrent, _ in sections) > 1:
        kinds = [[layer for layer in attention if (layer in sliding) == wanted] for wanted in (False, True)]
    if any(recurrent for recurrent, _ in sections):
        kinds.append(sorted({tensor.layer or 0 for tensor in trunk if tensor.role is None}))
    ours = [sorted(set(layers)) for _, layers in sorted(sections.items())]
    if list(map(len, ours)) != list(map(len, kinds)):
        raise CacheOracleError(
            f"{dump.label} holds its layers in groups of {_sizes(ours)}, by their kind of cache and without numbers, "
            f"but those of {other.label} fall in groups of {_sizes(kinds)}. List the model's number for each layer, "
            "in the file's order, with --layer-map, as in --layer-map 5,11,0-4,6-10."
        )
    numbers = {old: new for olds, news in zip(ours, kinds, strict=True) for old, new in zip(olds, news, strict=True)}
    tensors = [
        replace(tensor, name=f"layers.{numbers[tensor.layer or 0]}.{tensor.name.rpartition('.')[2]}")
        if tensor.hints.layer_group is not None
        else tensor
        for tensor in dump.tensors
    ]
    order = ", ".join(map(str, numbers.values()))
    return replace(dump, tensors=tensors, notes=[*dump.notes, f"The layers of {dump.label} were taken to be {order}."])


def _sizes(groups: list[list[int]]) -> str:
    return " and ".join(str(len(group)) for group in groups)


def _sliding(dump: Dump, tensors: list[Tensor]) -> set[int]:
    """From a ring's size in the state, else from the config, else from having fewer rows than another layer."""
    layers = {tensor.layer or 0 for tensor in tensors}
    if rings := {layer for layer in layers if window_of(dump, layer, from_config=False)}:
        return rings
    config = text_config(dump.config)
    if isinstance(types := config.get("layer_types"), list):
        return {layer for layer, kind in enumerate(types) if "sliding" in str(kind)}
    if type(period := config.get("sliding_window_pattern")) is int and period > 0:
        return {layer for layer in layers if (layer + 1) % period}
    rows = {tensor.layer or 0: tensor.shape[axis] for tensor in tensors if (axis := tensor.position_axis) is not None}
    return {layer for layer, count in rows.items() if count < max(rows.values())}


def window_of(dump: Dump, layer: int, from_config: bool = True) -> int | None:
    sizes: list[object] = [state.get(f"layers.{layer}.max_size") for state in dump.state.values()]
    sizes += [text_config(dump.config).get("sliding_window")] * from_config
    return next((size for size in sizes if type(size) is int and size > 0), None)
