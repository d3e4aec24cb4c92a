"""Reads the files of mlx-lm's `save_prompt_cache`, which hold each layer's state as a flattened tree.

0.31 keeps numbers as text in the metadata (`0.<layer>`), and the classes under `2.<layer>`.
0.32 keeps numbers as arrays, the classes under `1.<layer>`, and under `2.<n>` which arrays stand for plain values.
mlx-swift-lm follows 0.31, with the differences that `swift` lists.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from cacheoracle.errors import CacheOracleError
from cacheoracle.formats.limits import MOST_AXES
from cacheoracle.formats.mlx_lm.caches import Entry, MalformedCache, saved_state, whole_numbers
from cacheoracle.formats.mlx_lm.swift import MODEL_STATE, from_swift
from cacheoracle.tensors.dump import Dump, State, Tensor
from cacheoracle.tensors.health import unused_nans

Tree = dict[str, Any]
_MOST_TEXT = 4096


def read_prompt_cache(path: Path, tensors: list[Tensor], metadata: Mapping[str, str]) -> Dump:
    state: State = {}
    dump = Dump(str(path), [tensor for tensor in tensors if tensor.name.startswith(MODEL_STATE)], state={None: state})
    with_nans: list[str] = []
    cached = [tensor for tensor in tensors if not tensor.name.startswith(MODEL_STATE)]
    try:
        for entry in _entries(cached, metadata):
            prefix = entry.name
            found = saved_state(entry)
            dump.tensors += [replace(tensor, name=f"{prefix}.{part}") for part, tensor in found.parts.items()]
            state.update({f"{prefix}.{name}": value for name, value in found.state.items()})
            with_nans += [f"{prefix}.{part}" for part in found.unused_nans]
            if found.note:
                dump.notes.append(f"{path}: {found.note}")
    except MalformedCache as error:
        raise CacheOracleError(
            f"{path} is no whole prompt cache of mlx-lm 0.31, 0.32 or mlx-swift-lm: {error}. Save it again."
        ) from None
    if with_nans:
        dump.notes.append(f"{path} has {unused_nans(with_nans)}")
    return dump


def _entries(tensors: list[Tensor], metadata: Mapping[str, str]) -> Iterator[Entry]:
    old = bool(metadata["2.0"])
    users = "1." if old else "0."  # the caller's own metadata, whose keys may be anything
    meta = _tree({key: value for key, value in metadata.items() if not key.startswith(users)})
    leaves: dict[str, Any] = {tensor.name: tensor for tensor in tensors}
    for mark in () if old else _branch(meta, "2").values():
        if isinstance(mark, dict):
            _make_plain(leaves, mark.get("0"), mark.get("1"))
    states, classes = _tree(leaves), _branch(meta, "2" if old else "1")
    if odd := states.keys() - classes.keys():
        raise MalformedCache(f"layer {min(odd)} has arrays but no class")
    for layer, kind in classes.items():
        facts = _branch(_branch(meta, "0"), layer) if old else None
        yield from _members(f"layers.{_index(layer)}", kind, states.get(layer, {}), facts)


def _members(prefix: str, kind: object, state: object, facts: Tree | None) -> Iterator[Entry]:
    if not isinstance(kind, str):
        raise MalformedCache(f"{prefix} has no class")
    fields = state if isinstance(state, dict) else {"": state}
    if kind != "CacheList" or isinstance((facts or {}).get("0"), str):  # Swift lists its members in texts
        yield from from_swift(Entry(prefix, kind, fields, facts))
    elif facts is None:
        for index in fields:
            member = _branch(fields, index)
            yield from _members(f"{prefix}.{_index(index)}", member.get("1"), member.get("0", {}), None)
    else:
        kinds = _branch(facts, "0")
        for index in sorted(kinds.keys() | fields.keys()):
            own = _branch(_branch(facts, "1"), index)
            yield from _members(f"{prefix}.{_index(index)}", kinds.get(index), fields.get(index, {}), own)


def _make_plain(leaves: dict[str, Any], name: object, kind: object) -> None:
    tensor = leaves.get(name) if isinstance(name, str) else None
    if not isinstance(tensor, Tensor) or tensor.size > _MOST_TEXT:
        raise MalformedCache(f"its metadata marks {name!r:.40} as a plain value, and there is none")
    if kind == "none":
        leaves[tensor.name] = None
    elif kind == "string":
        leaves[tensor.name] = "".join(chr(code) if 0 <= code < 0xD800 else "?" for code in whole_numbers(tensor))
    elif kind == "scalar" and tensor.size == 1:
        number = tensor.values().item() if tensor.dtype.is_float else whole_numbers(tensor)[0]
        leaves[tensor.name] = bool(number) if tensor.dtype.kind == "bool" else number
    else:
        raise MalformedCache(f"{tensor.name} is marked as {kind!r:.40}")


def _tree(flat: Mapping[str, Any]) -> Tree:
    root: Tree = {}
    for name, leaf in flat.items():
        *parents, last = name.split(".", MOST_AXES)
        node = root
        for parent in parents:
            node = node.setdefault(parent, {})
            if not isinstance(node, dict):
                raise MalformedCache(f"{name} lies inside another entry")
        if last in node:
            raise MalformedCache(f"other entries lie inside {name}")
        node[last] = leaf
    return root


def _branch(tree: Tree, key: str) -> Tree:
    found = tree.get(key)
    return found if isinstance(found, dict) else {}


def _index(key: str) -> str:
    if not re.fullmatch("0|[1-9][0-9]{0,8}", key):
        raise MalformedCache(f"{key!r:.40} stands where a number should")
    return key
