"""Reads config.json and state.json. With tokens.json and plan.json, they serve a foreign folder as a manifest would."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cacheoracle.errors import CacheOracleError
from cacheoracle.files import read_json
from cacheoracle.schema import Table, integer, list_of, number
from cacheoracle.tensors.dump import State, StateValue
from cacheoracle.tensors.names import stage_named

SIDECARS = ("tokens.json", "plan.json", "config.json", "state.json")

_SIZES = ("hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim", "num_hidden_layers")
_FACTORS = ("rope_theta", "partial_rotary_factor")
_MOST_DEPTH = 8


def read_config(path: Path) -> dict[str, Any]:
    config: dict[str, Any] = read_json(path)
    outer = Table(config, path)
    for entries, table in ((config, outer), (config.get("text_config") or {}, outer.table("text_config"))):
        entries.update({key: _whole(entries[key]) for key in _SIZES if key in table})
        for key in (*_SIZES, *_FACTORS):
            rule = integer().called("a whole number, without quotes") if key in _SIZES else number()
            table.get(key, list_of(rule, 1) if isinstance(entries.get(key), list) else rule)  # a list is by layer
    return config


def read_state(path: Path, stage: str | None) -> dict[str | None, State]:
    """Return the entries by stage. Those that name none belong to `stage`, the stage of the file's folder."""
    document = Table(read_json(path), path, 'Write it as {"layers.0.offset": 46}, or remove it.').entries
    state: dict[str | None, State] = {}
    for key, value in document.items():
        named = stage_named(key) if isinstance(value, dict) else None
        entries = state.setdefault(named or stage, {})
        for name, item in _flattened([] if named else [key], value, path):
            if name in entries:
                raise CacheOracleError(f"{path} gives {name} twice. Remove one.")
            entries[name] = item
    return state


def _flattened(keys: list[str], value: Any, path: Path) -> Iterator[tuple[str, StateValue]]:
    name = ".".join(keys)
    if isinstance(value, list) and value and all(isinstance(item, dict | list) for item in value):
        value = {str(index): item for index, item in enumerate(value)}
    if isinstance(value, dict) and len(keys) < _MOST_DEPTH:
        for key, item in value.items():
            yield from _flattened([*keys, key], item, path)
    elif isinstance(value, int) or value is None or (isinstance(value, float) and math.isfinite(value)):
        yield name, _whole(value)
    elif isinstance(value, list) and all(type(_whole(item)) is int for item in value):
        yield name, [_whole(item) for item in value]
    elif isinstance(value, str) and not _reads_as_number(value):
        yield name, value
    else:
        raise CacheOracleError(
            f"{path} gives {name} as {value!r:.40}. Write a number, true or false, or a list of whole numbers, "
            "without quotes."
        )


def _reads_as_number(text: str) -> bool:
    return text.strip().lower() in ("true", "false") or text.strip().lstrip("+-").replace(".", "", 1).isdigit()


def _whole(value: Any) -> Any:
    """Some JSON writers have one type of number, and write 46 as 46.0."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
