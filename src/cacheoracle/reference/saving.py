"""Save a cache attribute by attribute, without pickle. It serves classes that a runtime's own files cannot hold."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from cacheoracle.reference.backend import Backend, is_array
from cacheoracle.reference.entries import backend_in, is_cache_object, leaves
from cacheoracle.tensors.dtypes import dtype_named


def save_cache(cache: list[Any], path: Path) -> None:
    arrays: dict[str, Any] = {}

    def describe(value: Any) -> Any:
        if is_array(value):
            name = str(len(arrays))
            arrays[name], dtype = backend_in(value).to_bits(value, False)
            return {"array": name, "dtype": dtype.name}
        if value is None or isinstance(value, int | float | str):
            return {"value": value}
        if isinstance(value, list | tuple):
            return {"items": [describe(item) for item in value], "tuple": isinstance(value, tuple)}
        if is_cache_object(value) or (type(value) is dict and all(isinstance(key, str | int) for key in value)):
            fields = value if isinstance(value, dict) else vars(value)
            return {"fields": [(name, describe(item)) for name, item in fields.items()]}
        if type(value).__name__ == "Dtype":  # MLX's, which a paged cache keeps for its next pages
            return {"dtype": str(value).rpartition(".")[2]}
        return {}  # a function or a lock: the fresh entry has its own

    layout = {name: describe(entry) for name, entry in leaves(cache)}
    np.savez(path.with_suffix(".npz"), layout=json.dumps(layout), **arrays)


def load_cache(path: Path, fresh: list[Any], backend: Backend) -> list[Any]:
    """Fill `fresh`, an empty cache of the same classes."""
    with np.load(path.with_suffix(".npz")) as file:
        arrays = dict(file)

    def build(node: dict[str, Any], old: Any) -> Any:
        if "array" in node:
            return backend.from_bits(arrays[node["array"]], dtype_named(node["dtype"]))
        if "dtype" in node:
            dtype = dtype_named(node["dtype"])
            return backend.from_bits(np.zeros(1, dtype.storage), dtype).dtype
        if "items" in node:
            olds = [*(old if isinstance(old, list | tuple) else ()), *[None] * len(node["items"])]
            items = map(build, node["items"], olds)
            if hasattr(old, "_make"):  # a named tuple keeps its class
                return old._make(items)
            return tuple(items) if node["tuple"] else list(items)
        if "fields" in node:
            holder = old if is_cache_object(old) else dict(old or {})
            fields = holder if isinstance(holder, dict) else vars(holder)
            fields.update({name: build(item, fields.get(name)) for name, item in node["fields"]})
            return holder
        return node.get("value", old)

    layout = json.loads(str(arrays["layout"]))
    for name, entry in leaves(fresh):
        build(layout[name], entry)
    return fresh
