"""Compares what surrounds the arrays: tokens, provenance, offsets, cursors and flags."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from cacheoracle.tensors.dump import Dump, StateValue
from cacheoracle.tensors.names import TensorKey, stage_order

_WALKED = "tokens", "drafts", "accepted", "decoded", "turn"  # the parts of a plan that decide which rows exist


@dataclass(frozen=True)
class TokenDifference:
    position: int
    a: int | None  # None past the end
    b: int | None
    lengths: tuple[int, int]


@dataclass(frozen=True)
class StateDifference:
    stage: str | None
    name: str
    a: StateValue
    b: StateValue


@dataclass(frozen=True)
class StateComparison:
    compared: int
    differences: list[StateDifference]
    unmatched: list[str]  # native entries that the oracle does not record
    missing: list[str]  # the oracle's entries that the native does not record


def compare_tokens(native: Dump, oracle: Dump) -> TokenDifference | None:
    if native.tokens is None or oracle.tokens is None:
        return None
    for position, (a, b) in enumerate(zip_longest(native.tokens, oracle.tokens)):
        if a != b:
            return TokenDifference(position, a, b, (len(native.tokens), len(oracle.tokens)))
    return None


def compare_state(native: Dump, oracle: Dump, stages: Mapping[str | None, str | None]) -> StateComparison:
    """An entry without a layer, such as `offset`, stands for that entry of every layer of the trunk."""
    compared, differences, unmatched, missing = 0, [], [], []
    for own_stage, stage in sorted(stages.items(), key=lambda item: stage_order(item[1])):
        native_state = native.state.get(None, {}) | native.state.get(own_stage, {})
        oracle_state = oracle.state.get(None, {}) | oracle.state.get(stage, {})
        used = set()
        for name in sorted(oracle_state.keys() | native_state.keys(), key=lambda name: TensorKey.of(name).order):
            keys = _entry_for(name, native_state), _entry_for(name, oracle_state)
            if keys[0] is None or keys[1] is None:
                if name in oracle_state:
                    missing.append(name)
                continue
            used.add(keys[0])
            compared += 1
            a, b = native_state[keys[0]], oracle_state[keys[1]]
            if _plain(a) != _plain(b):
                differences.append(StateDifference(stage or own_stage, name, a, b))
        unmatched += [name for name in native_state if name not in used]
    return StateComparison(compared, differences, unmatched, missing)


def _entry_for(name: str, state: Mapping[str, StateValue]) -> str | None:
    if name in state:
        return name
    general = name.rpartition(".")[2]
    return general if name.startswith("layers.") and general in state else None


def _plain(value: StateValue) -> object:
    """A batch of one holds the same state as no batch."""
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def compare_provenance(native: Dump, oracle: Dump) -> dict[str, tuple[Any, Any]]:
    """Return the facts that both sides record and on which they disagree."""
    native_state, oracle_state = (dict(_flattened(dump.provenance, "")) for dump in (native, oracle))
    for facts, dump in ((native_state, native), (oracle_state, oracle)):
        facts.update(_flattened(dump.config or {}, "config."))
        facts.update((f"plan.{key}", value) for key, value in (dump.plan or {}).items() if key in _WALKED[1:])
    return {
        key: (value, oracle_state[key])
        for key, value in native_state.items()
        if key in oracle_state and oracle_state[key] != value
    }


def _flattened(table: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict) and prefix.count(".") < 4:
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
