"""A cache on disk, attribute by attribute, for the classes that a runtime's own files cannot hold. No pickle."""

import json
from pathlib import Path
from typing import Any

import mlx.core as mx

from cacheoracle.reference.mlx.arrays import MxArray
from cacheoracle.reference.mlx.entries import is_holder, leaves


def save_cache(cache: list[Any], path: Path) -> None:
    arrays: dict[str, MxArray] = {}

    def describe(value: Any) -> Any:
        if isinstance(value, mx.array):
            if not value.size:  # safetensors files of MLX cannot hold these
                return {"empty": value.shape, "dtype": str(value.dtype).rpartition(".")[2]}
            arrays[name := str(len(arrays))] = value
            return {"array": name}
        if value is None or isinstance(value, int | float | str):
            return {"value": value}
        if isinstance(value, list | tuple):
            return {"items": [describe(item) for item in value], "tuple": isinstance(value, tuple)}
        if is_holder(value) or (type(value) is dict and all(isinstance(key, str) for key in value)):
            fields = value if isinstance(value, dict) else vars(value)
            return {"fields": {name: describe(item) for name, item in fields.items()}}
        return {}  # a function or a lock: the fresh entry has its own

    layout = {name: describe(entry) for name, entry in leaves(cache)}
    mx.save_safetensors(str(path), arrays, {"layout": json.dumps(layout)})


def load_cache(path: Path, fresh: list[Any]) -> list[Any]:
    """Fill `fresh`, an empty cache of the same classes."""
    arrays, metadata = mx.load(str(path), return_metadata=True)

    def build(node: dict[str, Any], old: Any) -> Any:
        if "array" in node:
            return arrays[node["array"]]
        if "empty" in node:
            return mx.zeros(node["empty"], getattr(mx, node["dtype"].replace("bool", "bool_")))
        if "items" in node:
            olds = [*(old if isinstance(old, list | tuple) else ()), *[None] * len(node["items"])]
            return (tuple if node["tuple"] else list)(map(build, node["items"], olds))
        if "fields" in node:
            holder = old if is_holder(old) else dict(old or {})
            fields = holder if isinstance(holder, dict) else vars(holder)
            fields.update({name: build(item, fields.get(name)) for name, item in node["fields"].items()})
            return holder
        return node.get("value", old)

    layout = json.loads(metadata["layout"])
    for name, entry in leaves(fresh):
        build(layout[name], entry)
    return fresh
