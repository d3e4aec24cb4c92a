"""Takes one sequence out of a batch, without its padding."""

from dataclasses import replace
from itertools import groupby

from cacheoracle.align.inputs import MASK, TABLE, find_input, is_input, row_of
from cacheoracle.align.options import ReadOptions
from cacheoracle.align.pages import is_paged
from cacheoracle.errors import CacheOracleError
from cacheoracle.tensors.dump import Dump, State, Tensor
from cacheoracle.tensors.names import KV_AXES
from cacheoracle.tensors.views import Rows

_BATCH_STATE = ("left_padding", "cursor", "steps", "rotated")  # these describe the batch's buffer, not one sequence


def select_sequence(native: Dump, oracle: Dump, options: ReadOptions) -> tuple[Dump, Dump]:
    """--sequence picks from the native, and from the oracle if that is a batch too."""
    names = {tensor.name for tensor in oracle.tensors}
    own_mask = any(is_input(tensor, MASK) and tensor.name not in names for tensor in native.tensors)
    if options.sequence is None and not own_mask:
        return native, oracle
    count, oracle_count = _batch_size(native, options), _batch_size(oracle, options.for_oracle())
    if options.sequence is None and max(count, oracle_count) > 1:
        return native, oracle
    sequence = options.sequence or 0
    # The reader of a llama.cpp file has picked already, and so does a table in state.json.
    picked = any(tensor.hints.layer_group is not None for tensor in native.tensors) or (count == 1 and _listed(native))
    if sequence >= count and not picked:
        raise CacheOracleError(
            f"{native.label} holds {count:,} sequence{'s' if count > 1 else ''}, counted from 0, so there is no "
            f"sequence {sequence}. Correct --sequence."
        )
    if sequence < oracle_count > 1:
        oracle = _select(oracle, sequence, oracle_count, options.for_oracle())
    return native if picked else _select(native, sequence, count, options), oracle


def _listed(dump: Dump) -> bool:
    return is_paged(dump) and not any(is_input(tensor, TABLE) for tensor in dump.tensors)


def _batch_size(dump: Dump, options: ReadOptions) -> int:
    inputs = [each.shape[0] for each in dump.tensors if len(each.shape) == 2 and is_input(each, f"{MASK}|{TABLE}")]
    caches = [] if is_paged(dump) else [each for each in dump.tensors if each.role and len(each.shape) == len(KV_AXES)]
    others = [each.shape[0] for each in dump.tensors if each.role is None and len(each.shape) >= 3]
    return next(iter(inputs + [each.shape[_kv_axes(options).index("batch")] for each in caches] + others), 1)


def _kv_axes(options: ReadOptions) -> tuple[str, ...]:
    declared = tuple(axis for axis in options.axes or KV_AXES if axis in KV_AXES)
    return declared if "batch" in declared else ("batch", *declared)


def _select(dump: Dump, sequence: int, count: int, options: ReadOptions) -> Dump:
    masks = {stage: row_of(found, sequence) for stage in dump.stages if (found := find_input(dump, MASK, stage))}
    paged, tensors = is_paged(dump), []
    for tensor in dump.tensors:
        axes = _kv_axes(options) if tensor.role else ("batch", "position")
        batch = axes.index("batch")
        batched = len(tensor.shape) > (0 if is_input(tensor) else 1) and tensor.shape[batch : batch + 1] == (count,)
        if not batched or (paged and tensor.role):
            tensors.append(tensor)
            continue
        single = _rows(tensor, batch, [(sequence, sequence + 1)])
        padding = dump.state.get(tensor.stage, dump.state.get(None, {})).get(f"{tensor.key.entry}.left_padding")
        if is_input(tensor) or len(tensor.shape) < 3:
            tensors.append(single)
        elif mask := masks.get(tensor.stage):
            tensors.append(
                _unpadded(single, mask, None if tensor.role and not options.axes else axes.index("position"))
            )
        elif tensor.role and isinstance(padding, list) and len(padding) == count:  # one of mlx-lm's batched caches
            tensors.append(_unpadded(single, [at >= padding[sequence] for at in range(single.shape[-2])], -2))
        else:
            tensors.append(single)
    state = {stage: _own_state(entries, sequence, count) for stage, entries in dump.state.items()}
    padded = max((mask.count(0) for mask in masks.values() if mask), default=0)
    note = f"Sequence {sequence} of the {count:,} in {dump.label} was read"
    note += f", without the {padded:,} positions that its attention_mask marks as padding." if padded else "."
    return replace(dump, tensors=tensors, state=state, notes=[*dump.notes, note] if padded or count > 1 else dump.notes)


def _unpadded(tensor: Tensor, mask: list[int] | list[bool], axis: int | None) -> Tensor:
    """A sliding window holds the last rows of the mask. Any other tensor must have just the mask's length."""
    if axis is None:
        axis = 1 if tensor.shape[1] == len(mask) != tensor.shape[-2] else -2
    rows = tensor.shape[axis]
    if rows != len(mask) and not (tensor.role and 0 < rows < len(mask)):
        return tensor
    runs = (list(run) for live, run in groupby(range(rows), lambda row: bool(mask[row - rows])) if live)
    return _rows(tensor, axis % len(tensor.shape), [(run[0], run[-1] + 1) for run in runs])


def _rows(tensor: Tensor, axis: int, ranges: list[tuple[int, int]]) -> Tensor:
    if ranges == [(0, tensor.shape[axis])]:
        return tensor
    tensor = tensor.checked()
    return tensor.viewed(Rows(tensor.data, axis, ranges))


def _own_state(entries: State, sequence: int, count: int) -> State:
    batched = any(name.endswith("left_padding") for name in entries)
    return {
        name: value[sequence] if isinstance(value, list) and len(value) == count and "table" not in name else value
        for name, value in entries.items()
        if not (batched and name.rpartition(".")[2] in _BATCH_STATE)
    }
