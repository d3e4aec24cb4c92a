"""Rewrites an entry of mlx-swift-lm's `savePromptCache` as mlx-lm 0.31 would have saved it.

The two files have the same outline. Swift's state is always a flat list of arrays, and its `metaState` a flat list of
texts with further fields. Nothing marks the writer, so each class is known by the count of those fields.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from cacheoracle.formats.mlx_lm.caches import Entry, MalformedCache

MODEL_STATE = "__mlx_lm_state_"  # marks arrays that belong to the model and not to its cache, and such files' classes
_MARKED_CLASS = re.compile(rf"^{MODEL_STATE}v1__:")
_MOST_NESTING = 8


def from_swift(entry: Entry, depth: int = 0) -> Iterator[Entry]:
    """Yield the entry, or each member of a list of caches. One that mlx-lm wrote is not changed."""
    kind = _MARKED_CLASS.sub("", entry.kind)
    entry = replace(entry, kind="KVCache" if kind == "KVCacheSimple" else kind)
    facts, arrays = _listed(entry.facts or {}), _listed(entry.fields)
    if not facts or not all(isinstance(fact, str) for fact in facts):
        yield entry
    elif kind == "CacheList":
        if depth > _MOST_NESTING:
            raise MalformedCache(f"{entry.name} lies in too many lists")
        for member in _members(entry.name, arrays, facts):
            yield from from_swift(member, depth + 1)
    elif kind == "RotatingKVCache" and len(facts) >= 5:
        keep, max_size, _step, offset, cursor, *_ = facts
        yield replace(entry, facts=_indexed([keep, max_size, offset, cursor]))
    elif kind == "QuantizedKVCache" and len(facts) == 4:  # the first is the step
        half = len(arrays) // 2
        fields = _indexed([_indexed(arrays[:half]), _indexed(arrays[half:])]) if len(arrays) in (4, 6) else entry.fields
        yield replace(entry, fields=fields, facts=_indexed(facts[1:]))
    elif kind in ("ArraysCache", "MambaCache") and len(facts) >= 2:  # empty slots are left out, and the others listed
        slots = facts[1].split(",") if facts[1] else []
        if len(slots) != len(arrays) or not all(re.fullmatch("[0-9]{1,4}", slot) for slot in slots):
            raise MalformedCache(f"{entry.name} has {len(arrays)} arrays for the slots {facts[1]!r:.40}")
        yield replace(entry, fields=dict(zip(slots, arrays, strict=True)))
    else:
        yield entry


def _members(name: str, arrays: list[Any], facts: list[str]) -> Iterator[Entry]:
    """The facts are the count of members, and then for each: its class, its counts of arrays and facts, its facts."""
    try:
        count, *facts = facts
        for index in range(int(count)):
            kind, array_count, fact_count, *facts = facts
            own, arrays = arrays[: int(array_count)], arrays[int(array_count) :]
            own_facts, facts = facts[: int(fact_count)], facts[int(fact_count) :]
            yield Entry(f"{name}.{index}", kind, _indexed(own), _indexed(own_facts))
    except ValueError:
        raise MalformedCache(f"{name}, a CacheList, does not describe each of its members") from None
    if arrays:
        raise MalformedCache(f"{name}, a CacheList, has arrays that belong to none of its members")


def _listed(tree: dict[str, Any]) -> list[Any]:
    return [tree.get(str(index)) for index in range(len(tree))]


def _indexed(items: Sequence[Any]) -> dict[str, Any]:
    return {str(index): item for index, item in enumerate(items)}
