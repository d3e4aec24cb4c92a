"""Writing cacheoracle.toml. The tables of other parts keep their text, comments included."""

import json
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cacheoracle.errors import CacheOracleError
from cacheoracle.pin.facts import flat_facts
from cacheoracle.pin.file import OWN_TABLES, PIN_VERSION, parse_toml
from cacheoracle.pin.overlay import FACTS, KEYS
from cacheoracle.pin.settings import BUILT_IN, Settings

_COMMENTS = {
    "reference": "# What runs. Options override the prompt, the dtype and the policies for one run.",
    "switches": "# Environment variables that every run sets. Another value, or an MLX_* one not listed, is drift.",
    "pinned": "# A run that finds anything else stops. Delete a line to let it vary; `init --force` pins anew.",
}
_ALWAYS = ("model", "runtime", "policy", "bank_policy")
_ORDER = ("model", "revision", "adapter", "runtime", "dtype", "device", "prompt", "tokens", "chat_template")


def pin_tables(settings: Settings, facts: Mapping[str, Any], folder: Path) -> dict[str, dict[str, Any]]:
    """The tables that pin these settings, for a pin in `folder`."""
    values, defaults, found = settings.to_json(), Settings().to_json(), flat_facts(facts)
    reference = {
        key: values[key]
        for key in dict.fromkeys((*_ORDER, *KEYS))
        if key not in OWN_TABLES and (key in _ALWAYS or values[key] != defaults[key])
    }
    reference["model"] = settings.model or BUILT_IN
    for key in ("model", "adapter"):
        if Path(reference.get(key, "")).is_relative_to(folder):  # so that the project can be moved or cloned
            reference[key] = "./" + os.path.relpath(reference[key], folder)
    pinned = {fact: found[fact] for fact in FACTS if found.get(fact) is not None}
    return {"reference": reference, "switches": dict(facts["switches"]), "pinned": pinned}


def pin_text(tables: Mapping[str, Mapping[str, Any]], previous: str, path: Path) -> str:
    preamble, others = _foreign_text(previous)
    own = [
        "\n".join([_COMMENTS[name], f"[{name}]", *(f"{_key(key)} = {_toml(value)}" for key, value in table.items())])
        for name, table in tables.items()
    ]
    text = "\n\n".join(filter(None, [f"{preamble}\nversion = {PIN_VERSION}".lstrip(), *own, others])) + "\n"
    try:
        intact = tomllib.loads(text.encode().decode()) == parse_toml(previous, path) | {
            "version": PIN_VERSION,
            **tables,
        }
    except ValueError:
        intact = False
    if not intact:
        raise CacheOracleError(
            f"{path} cannot be written without loss, and was left as it was. Check that the settings hold no null "
            "and only Unicode text, and that reference, switches and pinned are written as [tables]."
        )
    return text


def _foreign_text(text: str) -> tuple[str, str]:
    """What stands before the first table, and the tables that are not ours."""
    lines = text.replace("\r\n", "\n").split("\n")
    starts = []
    for at, line in enumerate(lines):
        if line.lstrip().startswith("[") and _parsed("\n".join(lines[:at])) is not None:  # not within a value
            first = at
            while (
                first
                and lines[first - 1].lstrip().startswith("#")
                and _parsed("\n".join(lines[: first - 1])) is not None
            ):
                first -= 1
            starts.append((first, next(iter(_parsed(line) or ()), "")))
    ends = [first for first, _ in starts] + [len(lines)]
    kept = [lines[first:end] for (first, name), end in zip(starts, ends[1:], strict=True) if name not in OWN_TABLES]
    preamble = [line for line in lines[: ends[0]] if not re.match(r"\s*version\s*=", line)]
    return "\n".join(preamble).strip(), "\n".join(line for block in kept for line in block).strip()


def _parsed(text: str) -> dict[str, Any] | None:
    try:
        return tomllib.loads(text)
    except ValueError:
        return None


def _key(key: str) -> str:
    return key if re.fullmatch("[A-Za-z0-9_-]+", key) else _toml(key)


def _toml(value: object) -> str:
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{_key(key)} = {_toml(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
