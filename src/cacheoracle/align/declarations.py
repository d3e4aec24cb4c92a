"""Applies what the user declares: what to leave out, the stage, the layers, and the dtype of bits."""

from collections.abc import Callable
from dataclasses import replace

from cacheoracle.align.options import ReadOptions
from cacheoracle.align.spelling import OUTPUTS
from cacheoracle.errors import CacheOracleError
from cacheoracle.formats.readers import is_ignored
from cacheoracle.tensors.dtypes import DType
from cacheoracle.tensors.dump import Dump, Tensor
from cacheoracle.tensors.names import TensorKey
from cacheoracle.tensors.views import Mapped


def declare(dump: Dump, options: ReadOptions) -> Dump:
    dump = replace(dump, notes=[*options.notes, *dump.notes])
    if options.stage is not None:
        dump = _in_stage(dump, options.stage)
    dump = select_tensors(_with_state_placed(dump), options)
    if options.dtype is not None and options.dtype.is_float and dump.kind == "foreign":
        dump = _as_floats(dump, options.dtype)
    return check_distinct(dump)


def select_tensors(dump: Dump, options: ReadOptions, may_be_empty: bool = False) -> Dump:
    """Apply --ignore, and then --layer-map."""
    ignored = {each: None for each in dump.tensors if is_left_out(each, options)}
    if ignored:
        kept = [tensor for tensor in dump.tensors if tensor not in ignored]
        if not kept and not may_be_empty:
            raise CacheOracleError(f"--ignore leaves nothing of {dump.label}. Ignore less.")
        note = (
            f"--ignore leaves {len(ignored):,} of the tensors of {dump.label} out, such as {next(iter(ignored)).label}."
        )
        dump = replace(dump, tensors=kept, notes=[*dump.notes, note])
    return dump if options.layer_map is None else _renumbered(dump, options.layer_map)


def is_left_out(tensor: Tensor, options: ReadOptions) -> bool:
    """--ignore takes a glob for a tensor's name, or its origin just as a message gives it."""
    return tensor.origin in options.ignore or is_ignored(options.ignore, tensor.name, tensor.label)


def only_stage(dump: Dump, stage: str) -> Dump:
    tensors = [tensor for tensor in dump.tensors if tensor.stage == stage]
    state = {owner: entries for owner, entries in dump.state.items() if owner in (None, stage)}
    return replace(dump, tensors=tensors, state=state)


def check_distinct(dump: Dump) -> Dump:
    seen: dict[tuple[str | None, str], Tensor] = {}
    for tensor in dump.tensors:
        if (twin := seen.setdefault((tensor.stage, tensor.name), tensor)) is not tensor:
            raise CacheOracleError(
                f"{twin.origin} and {tensor.origin} are both read as {tensor.label}. Leave one out with --ignore, "
                "or tell them apart with --pattern or --layer-map."
            )
    return dump


def _in_stage(dump: Dump, stage: str) -> Dump:
    others = [str(other) for other in dump.stages if other not in (None, stage)]
    staged = [tensor if tensor.stage else replace(tensor, stage=stage) for tensor in dump.tensors]
    selected = only_stage(replace(dump, tensors=staged), stage)
    if not selected.tensors:
        raise CacheOracleError(f"{dump.label} has no stage {stage}; it has {', '.join(others)}. Correct --stage.")
    note = f"Only the stage {stage} of {dump.label} was read, not {', '.join(others)}."
    return replace(selected, notes=[*dump.notes, note]) if others else selected


def _with_state_placed(dump: Dump) -> Dump:
    """State is compared beside the tensors of its stage, so the state of a stage without tensors would be missed."""
    stages = dump.stages
    orphans = [stage for stage, entries in dump.state.items() if entries and stage is not None and stage not in stages]
    if not orphans:
        return dump
    if stages != [None]:
        note = f"{dump.label} gives state for {', '.join(orphans)} but no tensors, so that state is not compared."
        return replace(dump, notes=[*dump.notes, note])
    if orphans[1:]:
        raise CacheOracleError(
            f"{dump.label} gives state for {', '.join(orphans)}, but its tensors name no stage. Pass --stage."
        )
    return _in_stage(dump, orphans[0])


def _renumbered(dump: Dump, layer_map: Callable[[int], int]) -> Dump:
    def moved(name: str) -> str:
        key = TensorKey.of(name)
        if key.layer is None or key.mtp:
            return name
        if (layer := layer_map(key.layer)) < 0:
            raise CacheOracleError(f"--layer-map turns {name} of {dump.label} into layer {layer}. Correct it.")
        return f"layers.{layer}.{key.part}"

    tensors = [replace(tensor, name=moved(tensor.name)) for tensor in dump.tensors]
    state = {stage: {moved(name): value for name, value in entries.items()} for stage, entries in dump.state.items()}
    changed = [(old, new) for old, new in zip(dump.tensors, tensors, strict=True) if old.name != new.name]
    notes = [f"--layer-map renumbers {len(changed):,} tensors: {old.name} is {new.name}." for old, new in changed[:1]]
    return replace(dump, tensors=tensors, state=state, notes=dump.notes + notes)


def _as_floats(dump: Dump, dtype: DType) -> Dump:
    """Languages without bfloat16 or float8 save their bits as integers of the same width."""

    def holds_bits(tensor: Tensor) -> bool:
        cached = tensor.name in OUTPUTS or tensor.name.endswith((".keys", ".values")) or bool(tensor.hints.stack)
        integers = tensor.dtype.kind in ("int", "uint") and tensor.dtype.size == dtype.size
        return cached and integers and tensor.source is not None

    tensors = [
        tensor.viewed(Mapped(tensor.data, lambda bits: bits, dtype)) if holds_bits(tensor) else tensor
        for tensor in dump.tensors
    ]
    notes = [
        f"The {old.dtype} elements of {old.origin} and its like were read as the bits of {dtype}."
        for old in filter(holds_bits, dump.tensors)
    ]
    overruled = [tensor for tensor in tensors if tensor.role and tensor.hints.headerless and tensor.dtype != dtype]
    stated = [f"{tensor.origin} was read as {tensor.dtype}, as its name says." for tensor in overruled[:1]]
    return replace(dump, tensors=tensors, notes=dump.notes + notes[:1] + stated)
