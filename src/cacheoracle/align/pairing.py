"""Finding each native tensor's counterpart."""

import re
from dataclasses import dataclass, replace

from cacheoracle.align.options import ReadOptions
from cacheoracle.compare.pair import Pair
from cacheoracle.errors import CacheOracleError
from cacheoracle.formats.fitting import fit
from cacheoracle.tensors.dump import Dump, Tensor
from cacheoracle.tensors.names import STAGES, stage_order
from cacheoracle.tensors.positions import Positions

_ORDINAL = re.compile(r"^[0-9]+[._-](?=.)")
_RING_STATE = "offset", "keep"


@dataclass(frozen=True)
class Pairing:
    pairs: list[Pair]  # in order of computation
    missing: list[Tensor]  # the oracle's tensors that the native lacks
    stages: dict[str | None, str | None]  # the oracle's stage for each of the native's
    notes: list[str]


def pair_up(native: Dump, oracle: Dump, options: ReadOptions) -> Pairing:
    stages = {stage: _counterpart_stage(stage, native, oracle, options) for stage in native.stages}
    wanted = {(tensor.stage, tensor.name) for tensor in oracle.tensors}
    offered: dict[tuple[str | None, str], Tensor] = {}
    unnumbered, known_stages = _by_name_without_ordinal(oracle), set(oracle.stages)
    # A stage that the oracle lacks is reported first: it is the likelier mistake.
    for tensor in sorted(native.tensors, key=lambda tensor: stages[tensor.stage] in known_stages):
        key = stages[tensor.stage], tensor.name
        if key not in wanted:  # a folder of probes numbers its files to keep their order, and a recorder need not
            bare = _ORDINAL.sub("", tensor.name)
            match = unnumbered.get((key[0], bare))
            if match and bare in (match, tensor.name):  # two different numbers may well be two different things
                key = key[0], match
        if key not in wanted:
            raise _no_counterpart(tensor, key[0], oracle)
        if key in offered:
            raise CacheOracleError(
                f"{offered[key].origin} and {tensor.origin} are both {tensor.label}. Leave one out with --ignore."
            )
        offered[key] = tensor

    order = oracle.ordered()
    if native.in_execution_order and not oracle.in_execution_order:
        rank = {key: number for number, key in enumerate(offered)}
        order.sort(key=lambda tensor: (stage_order(tensor.stage), rank.get((tensor.stage, tensor.name), len(rank))))
    pairs, missing, notes = [], [], []
    for tensor in order:
        if (counterpart := offered.get((tensor.stage, tensor.name))) is None:
            missing.append(tensor)
            continue
        fitted_native, fitted_oracle, inferred = fit(counterpart, tensor, options)
        pairs.append(_pair(fitted_native, fitted_oracle, options))
        notes += inferred
    if not any(pair.native.size or pair.oracle.size for pair in pairs):
        raise CacheOracleError(
            f"{native.label} and {oracle.label} have no element in common, so there is nothing to judge. "
            "Check that the engine wrote its cache."
        )
    return Pairing(_with_positions(pairs, oracle), missing, stages, list(dict.fromkeys(notes)))


def _with_positions(pairs: list[Pair], oracle: Dump) -> list[Pair]:
    """Where no positions are recorded, a tensor with too few rows holds the last ones, as a window and logits do."""
    rows = {pair: pair.oracle.shape[axis] for pair in pairs if (axis := pair.position_axis) is not None}
    longest: dict[str | None, int] = {}
    for pair, count in rows.items():
        longest[pair.stage] = max(longest.get(pair.stage, 0), count if pair.oracle.role else 0)
    states = {stage: oracle.state.get(None, {}) | oracle.state.get(stage, {}) for stage in longest}

    def placed(pair: Pair) -> Pair:
        if pair not in rows or pair.oracle.positions != Positions():
            return pair
        key, state = pair.oracle.key, states[pair.stage]
        entry = key.name.rpartition(f".{key.role}")[0]
        offset, keep = (state.get(f"{entry}.{name}", state.get(name)) if key.role else None for name in _RING_STATE)
        length = offset if type(offset) is int else 0 if key.mtp else longest[pair.stage]
        if length <= rows[pair]:
            return pair
        positions = Positions(min(length - rows[pair], 1 << 40), keep if type(keep) is int and keep > 0 else 0)
        return replace(pair, oracle=replace(pair.oracle, positions=positions))

    return [placed(pair) for pair in pairs]


def _by_name_without_ordinal(dump: Dump) -> dict[tuple[str | None, str], str | None]:
    """The full names; None where several share the rest of theirs."""
    names: dict[tuple[str | None, str], str | None] = {}
    for tensor in dump.tensors:
        key = tensor.stage, _ORDINAL.sub("", tensor.name)
        names[key] = None if key in names else tensor.name
    return names


def _counterpart_stage(stage: str | None, native: Dump, oracle: Dump, options: ReadOptions) -> str | None:
    theirs = oracle.stages
    if stage in theirs:
        return stage
    if stage is None:
        if len(theirs) == 1:
            return theirs[0]
        example = next(tensor for tensor in native.tensors if tensor.stage is None)
        raise CacheOracleError(
            f"{example.origin or native.label} names no stage, and {oracle.label} has several "
            f"({', '.join(map(str, theirs))}). Pass --stage to say which it is."
        )
    named = [other for other in native.stages if other is not None]
    if theirs == [None]:
        if len(named) == 1:
            return None
        raise CacheOracleError(
            f"{oracle.label} names no stage, and {native.label} has several ({', '.join(named)}). "
            "Pass --stage to compare one of them."
        )
    return stage


def _no_counterpart(tensor: Tensor, stage: str | None, oracle: Dump) -> CacheOracleError:
    subject = f"{tensor.origin or tensor.label} has no counterpart"
    if stage not in oracle.stages:
        later = "Dump the later stages with `cacheoracle run`, or pick" if stage in STAGES[1:] else "Pick"
        return CacheOracleError(
            f"{subject}: {oracle.label} has no stage {stage} (it has {', '.join(map(str, oracle.stages))}). "
            f"{later} one stage with --stage, or leave the file out with --ignore."
        )
    names = [other.name for other in oracle.ordered() if other.stage == stage]
    sample = ", ".join(names if len(names) <= 4 else [*names[:2], "...", *names[-2:]])
    return CacheOracleError(
        f"{subject}: it was read as {tensor.name}, and {oracle.label} has {sample}. "
        "Say what it is with a name pattern (--pattern), or leave it out with --ignore."
    )


def _pair(native: Tensor, oracle: Tensor, options: ReadOptions) -> Pair:
    axis = oracle.position_axis
    fixed = [[size for index, size in enumerate(side.shape) if index != axis] for side in (native, oracle)]
    if len(native.shape) != len(oracle.shape) or fixed[0] != fixed[1]:
        raise CacheOracleError(
            f"{native.origin or native.label} has the shape {list(native.shape)}, but the oracle's {oracle.label} has "
            f"{list(oracle.shape)} ({', '.join(oracle.axis_names)}). Check that both ran the same model; "
            "if the axes are in another order, pass --axes."
        )
    native = replace(native, axes=oracle.axis_names)
    if options.positions is None or axis is None or oracle.layer is None:
        return Pair(native, oracle)
    start, stop = options.positions
    rows = oracle.shape[axis]
    stop = rows if stop is None else stop
    if not 0 <= start < stop <= rows:
        raise CacheOracleError(
            f"The positions {start}:{stop} are not among the {rows} rows of the oracle's {oracle.label}. "
            "Correct --positions."
        )
    for side in (native, oracle):
        if (start, stop) != (0, rows) or side.shape[axis] != rows:
            _ = native.data, oracle.data  # a hash covers all rows, so part of them needs the bytes
    return Pair(native, oracle, (start, stop))
