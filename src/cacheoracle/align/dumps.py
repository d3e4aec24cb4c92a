"""What can be settled about a foreign dump only with the other dump in view."""

from dataclasses import replace
from typing import Any

from cacheoracle.align.axes import arranged, as_declared, declared_axes
from cacheoracle.align.names import recognise
from cacheoracle.align.options import ReadOptions
from cacheoracle.align.stacks import stacked_axes, unstacked_like
from cacheoracle.errors import CacheOracleError
from cacheoracle.formats.declaring import check_distinct, declare, only_stage
from cacheoracle.formats.headerless import reshaped
from cacheoracle.formats.sidecars import text_config
from cacheoracle.tensors.dump import Dump, Tensor
from cacheoracle.tensors.names import KV_AXES


def align(native: Dump, oracle: Dump, options: ReadOptions) -> tuple[Dump, Dump]:
    if options.stage is not None and options.stage in oracle.stages:
        oracle = only_stage(oracle, options.stage)
    native, oracle = _lone_pair(native, oracle)
    native = _spelled_as(native, oracle)
    oracle = _spelled_as(oracle, native)
    native = _unstacked(native, oracle, options)
    oracle = _unstacked(oracle, native, options.for_oracle())
    _refuse_stacks(native, oracle)
    ours, theirs = (
        next((each for each in dump.tensors if each.hints.layer_group is not None), None) for dump in (native, oracle)
    )
    if ours and not theirs:
        native, oracle = _placed(native, ours, oracle, options)
    elif theirs and not ours:
        oracle, native = _placed(oracle, theirs, native, options.for_oracle())
    return native, _shaped_by_config(oracle, native, options)


def _placed(dump: Dump, sample: Tensor, other: Dump, options: ReadOptions) -> tuple[Dump, Dump]:
    from cacheoracle.formats.llamacpp.placing import placed

    theirs = _counterparts(sample, other)
    return placed(dump, other, theirs, options) if theirs else (dump, other)


def _counterparts(tensor: Tensor, other: Dump) -> list[Tensor]:
    """The other dump's tensors of the stage that `tensor` will pair with; none if that is not evident."""
    stages = other.stages
    stage = stages[0] if len(stages) == 1 and None in (tensor.stage, stages[0]) else tensor.stage
    return [each for each in other.tensors if each.stage == stage]


def _lone_pair(native: Dump, oracle: Dump) -> tuple[Dump, Dump]:
    """Two files of one array each are meant to be compared, unless both names say otherwise."""
    if len(native.tensors) != 1 or len(oracle.tensors) != 1:
        return native, oracle
    (a,), (b,) = native.tensors, oracle.tensors
    if a.name != b.name and a.hints.lone and a.layer is None:
        return replace(native, tensors=[replace(a, name=b.name)]), oracle
    if a.name != b.name and b.hints.lone and b.layer is None:
        return native, replace(oracle, tensors=[replace(b, name=a.name)])
    return native, oracle


def _spelled_as(dump: Dump, other: Dump) -> Dump:
    """A name that the other dump has to the letter, perhaps after one of its stages, is that tensor's."""
    names = {tensor.name for tensor in other.tensors}
    places = {(tensor.stage, tensor.name) for tensor in other.tensors}
    stages = {tensor.stage for tensor in other.tensors}

    def respelled(tensor: Tensor) -> Tensor:
        spelling = tensor.hints.spelling or tensor.name
        if spelling in names:
            return tensor if spelling == tensor.name else replace(tensor, name=spelling)
        for cut in (at for at, char in enumerate(spelling) if char in "-/"):
            stage, rest = spelling[:cut], spelling[cut + 1 :]
            if stage in stages and tensor.stage in (None, stage):
                found = None if (stage, rest) in places else recognise(rest)
                if (stage, name := found.name if found else rest) in places:
                    return replace(tensor, stage=stage, name=name)
        return tensor

    tensors = list(map(respelled, dump.tensors))
    if tensors != dump.tensors:
        dump = replace(dump, tensors=tensors)
        check_distinct(dump)
    return dump


def _unstacked(dump: Dump, other: Dump, options: ReadOptions) -> Dump:
    names = {tensor.name for tensor in other.tensors}
    stacks = {tensor for tensor in dump.tensors if tensor.hints.stack and tensor.name not in names}
    if not stacks:
        return dump
    notes: list[str] = []
    candidates = {stage: _counterparts(tensor, other) for stage, tensor in {t.stage: t for t in stacks}.items()}
    pieces = [
        piece
        for tensor in dump.tensors
        if tensor in stacks
        for piece in unstacked_like(tensor, candidates[tensor.stage], options, notes)
    ]
    late = declare(Dump(dump.label, pieces), ReadOptions(ignore=options.ignore, layer_map=options.layer_map))
    tensors = [tensor for tensor in dump.tensors if tensor not in stacks] + late.tensors
    dump = replace(dump, tensors=tensors, notes=dump.notes + notes + late.notes)
    check_distinct(dump)
    return dump


def _refuse_stacks(native: Dump, oracle: Dump) -> None:
    names = {tensor.name for tensor in oracle.tensors}
    stack = next((tensor for tensor in native.tensors if tensor.hints.stack and tensor.name not in names), None)
    if stack is not None and any(tensor.role for tensor in oracle.tensors):
        needed = stacked_axes(stack)
        raise CacheOracleError(
            f"{stack.origin} names no {' and no '.join(needed)}, and its shape {list(stack.shape)} does not settle it. "
            f"If it is a stack, name its axes, as in --axes {','.join((*needed, *KV_AXES[1:]))} (with --shape if it "
            "is headerless). Otherwise say what it is with --pattern, or leave it out with --ignore."
        )


def _shaped_by_config(oracle: Dump, native: Dump, options: ReadOptions) -> Dump:
    """Where both sides are headerless, a config.json may still give the heads of keys and values."""
    flat = {tensor.name for tensor in native.tensors if tensor.hints.shapeless and tensor.role}
    bare = [tensor for tensor in oracle.tensors if tensor.hints.shapeless and tensor.name in flat]
    if not bare:
        return oracle
    heads, dim = _geometry(oracle.config or native.config or {})
    row = heads * dim
    if row <= 0 or any(tensor.size % row or not tensor.name.endswith(str(tensor.role)) for tensor in bare):
        note = "Both sides are headerless, so indices are flat. --shape gives coordinates and causes."
        return replace(oracle, notes=[*oracle.notes, note])
    shaped = {}
    for tensor in bare:
        usual = reshaped(tensor, (1, heads, tensor.size // row, dim))
        declared = declared_axes(tensor, options)
        shaped[tensor] = arranged(tensor, as_declared(tensor, declared, usual), KV_AXES) if declared else usual
    note = f"Headerless keys and values were given {heads} heads of {dim} dims, from config.json."
    return replace(oracle, tensors=[shaped.get(each, each) for each in oracle.tensors], notes=[*oracle.notes, note])


def _geometry(config: dict[str, Any]) -> tuple[int, int]:
    """The heads and the head size of keys and values; zeros where they are unknown or differ between the two."""
    config = text_config(config)
    sizes = {key: value for key, value in config.items() if type(value) is int}
    if "kv_lora_rank" in sizes or "v_head_dim" in sizes or "global_head_dim" in sizes:
        return 0, 0
    queries = sizes.get("num_attention_heads", 0)
    return sizes.get("num_key_value_heads", queries), sizes.get(
        "head_dim", sizes.get("hidden_size", 0) // (queries or 1)
    )
