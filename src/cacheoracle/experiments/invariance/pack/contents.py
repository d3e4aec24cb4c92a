"""Checks that an engine dumped its requests' caches. One that writes the same thing every time is invariant too."""

from collections.abc import Mapping
from itertools import combinations

import numpy as np

from cacheoracle.experiments.invariance.results import Check
from cacheoracle.tensors.dump import Dump, Tensor
from cacheoracle.text import counted

LEAST_UNDECLARED_WINDOW = 64  # real windows are longer; where every request has fewer rows, rows were lost


def right_lengths(dumps: Mapping[str, Dump], tokens: Mapping[str, list[int]]) -> Check:
    """Each request's keys and values must have a row for every token, or for every token in a sliding window."""
    name = "each cache has its request's length"
    lengths = {request: len(ids) for request, ids in tokens.items()}
    rows: dict[tuple[str | None, str], dict[str, int]] = {}
    for request, dump in dumps.items():
        for tensor in dump.tensors:
            if tensor.key.in_trunk and tensor.role and tensor.size and (axis := tensor.position_axis) is not None:
                state = dump.state.get(tensor.stage, {})
                offset = state.get(f"{tensor.key.prefix}.offset", state.get("offset"))
                if isinstance(offset, int) and offset != lengths[request]:
                    return Check(name, False, f"{request} has the offset {offset} for {lengths[request]} tokens.")
                if not isinstance(offset, int) and tensor.shape[axis] != dump.model_config.sliding_window:
                    rows.setdefault((tensor.stage, tensor.name), {})[request] = tensor.shape[axis]
    for (_, tensor_name), held in rows.items():
        window = max(held.values())
        may_slide = window >= min(*lengths.values(), LEAST_UNDECLARED_WINDOW)
        for request, count in held.items():
            if count != (min(lengths[request], window) if may_slide else lengths[request]):
                found = f"{tensor_name} of {request} has {counted(count, 'row')} for {lengths[request]} tokens."
                return Check(name, False, f"{found} If it is a window or a buffer, record its offset in state.json.")
    if not any(each.role and each.position_axis is not None for dump in dumps.values() for each in dump.tensors):
        return Check(name, None, "No keys or values have a known shape.")
    return Check(name, True)


def distinct_caches(dumps: Mapping[str, Dump], tokens: Mapping[str, list[int]]) -> Check:
    """Requests with other tokens must differ in all their keys and values, or in some tensor if they have none."""
    name = "different requests give different caches"
    for first, second in combinations(dumps, 2):
        known = first in tokens and second in tokens
        if known and all(a == b for a, b in zip(tokens[first], tokens[second], strict=False)):
            continue
        others = {(each.stage, each.name): each for each in dumps[second].tensors}
        shared = [each for each in dumps[first].ordered() if each.size and (each.stage, each.name) in others]
        caches = [each for each in shared if each.key.is_kv and each.key.in_trunk]
        same = [each for each in caches or shared if _same(each, others[each.stage, each.name], cut=known)]
        if same and (caches or len(same) == len(shared)):
            return Check(
                name, False, f"{same[0].name} is the same for {first} and {second}. Dump each one's own cache."
            )
    for request, dump in dumps.items():
        if all(each.source is not None and not each.values().any() for each in dump.tensors):
            return Check(name, False, f"All that was dumped for {request} is zeros. Dump its cache.")
    return Check(name, True)


def _same(one: Tensor, other: Tensor, cut: bool) -> bool:
    """With `cut`, only the rows that both have are compared, so that a length alone makes no difference."""
    if one.source is None or other.source is None:
        return one.raw == other.raw
    bits = [one.bits(), other.bits()]
    if cut and one.position_axis is not None and one.position_axis == other.position_axis:
        rows = np.arange(min(each.shape[one.position_axis] for each in bits))
        bits = [each.take(rows, one.position_axis) for each in bits]
    elif cut:
        bits = [each.ravel()[: min(one.size, other.size)] for each in bits]
    return np.array_equal(bits[0], bits[1])
