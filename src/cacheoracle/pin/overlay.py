"""Checking the settings that a user wrote, in the pin or as options, and laying them over others."""

import difflib
import json
import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from cacheoracle.errors import CacheOracleError
from cacheoracle.pin.policies import Policies
from cacheoracle.pin.settings import BUILT_IN, DEVICES, MODEL_DTYPES, RESTORES, Settings
from cacheoracle.pin.tokens import checked_tokens, parse_tokens
from cacheoracle.tensors.dtypes import find_dtype

RUNTIMES = ("mlx-lm", "mtplx")
MODEL_FACTS = ("digest", "tokenizer")
FACTS = (*MODEL_FACTS, "mlx", "mlx-lm", "mtplx", "source", "chip")


def overlay(settings: Settings, table: Mapping[str, Any], where: str, folder: Path = Path()) -> Settings:
    """`table` has the keys of the pin's `[reference]`, and `switches` and `pinned`. Its paths start at `folder`."""
    refuse_unknown(table, KEYS, where)
    if "prompt" in table and "tokens" in table:
        raise CacheOracleError(f"{where}: a prompt and tokens are both given. Keep one.")
    changes: dict[str, Any] = {}
    for key, value in table.items():
        try:
            changes[key] = _value(key, value, settings, folder)
        except CacheOracleError as error:
            raise CacheOracleError(f"{where}: {key}: {error}") from None
    implied: dict[str, Any] = {}
    if "prompt" in changes:
        implied["tokens"] = None
    if "tokens" in changes:
        implied |= {"prompt": None, "chat_template": None, "template_args": {}}
    if changes.get("chat_template") is False:
        implied["template_args"] = {}
    pinned = dict(settings.pinned)
    if changes.get("model", settings.model) != settings.model:
        implied |= {"revision": None, "adapter": None, "dtype": None, "trust_remote_code": False}
        pinned = {fact: value for fact, value in pinned.items() if fact not in MODEL_FACTS}
    changes["pinned"] = pinned | changes.get("pinned", {})
    result = replace(settings, **(implied | changes))
    _check_together(result, where)
    return result


def refuse_unknown(table: Mapping[str, Any], known: Collection[str], where: str) -> None:
    for key in table:
        if key not in known:
            close = difflib.get_close_matches(key.strip().lower(), list(known), 1)
            hint = f"Did you mean {close[0]}?" if close else f"The keys are: {', '.join(known)}."
            raise CacheOracleError(f"{where} has the unknown key {key!r}. {hint}")


def check_version(document: Mapping[str, Any], known: int, path: Path, noun: str) -> None:
    version = document.get("version", known)
    if type(version) is not int:
        raise CacheOracleError(f"{path} gives its version as {version!r:.40}. Write the whole number {known}.")
    if version != known:
        raise CacheOracleError(
            f"{path} is a {noun} of version {version}, and this cacheoracle reads version {known}. Upgrade cacheoracle."
        )


def _value(key: str, value: Any, settings: Settings, folder: Path) -> Any:
    if key in ("policy", "bank_policy"):
        specs = [f"{group}={policy}" for group, policy in value.items()] if isinstance(value, dict) else value
        specs = specs if isinstance(specs, list | tuple) and specs else [specs]
        return Policies.parse([_text(spec) for spec in specs], getattr(settings, key))
    if key == "tokens":
        return parse_tokens(value, folder) if isinstance(value, str) else checked_tokens(value, "The value")
    if key in ("model", "adapter"):
        return None if key == "model" and value == BUILT_IN else _place(_text(value), folder, key == "model")
    return _PLAIN[key](value)


def _check_together(settings: Settings, where: str) -> None:
    if settings.tokens is not None and (settings.chat_template or settings.template_args):
        raise CacheOracleError(f"{where}: token ids are used as they are, with no chat template. Give a prompt.")
    if settings.chat_template is False and settings.template_args:
        raise CacheOracleError(f"{where}: template arguments need the chat template, which is turned off.")
    if settings.kv_bits and settings.max_kv_size:
        raise CacheOracleError(f"{where}: mlx-lm cannot quantize a rotating cache. Drop kv_bits or max_kv_size.")
    if settings.kv_group_size != Settings.kv_group_size and not settings.kv_bits:
        raise CacheOracleError(f"{where}: a group size applies only to a quantized cache. Give kv_bits too.")


def _place(text: str, folder: Path, may_be_on_hub: bool) -> str:
    path = folder / os.path.expanduser(text)  # noqa: PTH111 (never raises)
    on_hub = may_be_on_hub and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", text) and not os.path.exists(path)  # noqa: PTH110
    return text if on_hub else os.path.normpath(path.absolute())


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise CacheOracleError(f"{value!r:.60} is not a string. Put it in quotes, so that it is read as written.")
    if not value or "\0" in value:
        raise CacheOracleError("the text is empty or holds a NUL. Give a value, or leave the setting out.")
    return value


def _flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise CacheOracleError(f"{value!r:.60} is neither true nor false. Write one of them, without quotes.")
    return value


def _at_least(least: int) -> Callable[[object], int]:
    def check(value: object) -> int:
        if type(value) is not int or not least <= value < 2**31:
            raise CacheOracleError(f"{value!r:.60} is out of range or no whole number. Give one of at least {least}.")
        return value

    return check


def _one_of(*choices: Any) -> Callable[[object], Any]:
    def check(value: object) -> Any:
        if type(value) is not type(choices[0]) or value not in choices:
            raise CacheOracleError(f"{value!r:.60} is not supported. Use one of: {', '.join(map(str, choices))}.")
        return value

    return check


def _runtime(value: object) -> str:
    name = _text(value)
    if name not in RUNTIMES and not re.fullmatch(r"(.+\.py|\w+(\.\w+)*):\w+(\.\w+)*", name):
        raise CacheOracleError(f"{name!r} is not a runtime. Use mlx-lm, mtplx, or module:factory for your own.")
    return name


def _table(value: object) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise CacheOracleError(f'{value!r:.60} is not a table. Write one such as {{ name = "value" }}.')
    return dict(value)


def _template_args(value: object) -> dict[str, Any]:
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        raise CacheOracleError("a date or a number that is not finite cannot be passed. Put it in quotes.") from None
    return _table(value)


def _switches(value: object) -> dict[str, str]:
    switches = _table(value)
    for name, setting in switches.items():
        if not re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", name):
            raise CacheOracleError(f"{name!r} is not the name of an environment variable.")
        if setting != "":
            _text(setting)
    return switches


def _pinned(value: object) -> dict[str, str]:
    refuse_unknown(_table(value), FACTS, "the table")
    return {fact: _text(expected) for fact, expected in _table(value).items()}


_PLAIN: dict[str, Callable[[Any], Any]] = {
    "revision": _text,
    "runtime": _runtime,
    "trust_remote_code": _flag,
    "prompt": _text,
    "chat_template": _flag,
    "template_args": _template_args,
    "dtype": lambda value: _one_of(*MODEL_DTYPES)(str(find_dtype(_text(value)) or value)),
    "device": lambda value: _one_of(*DEVICES)("metal" if value == "gpu" else value),
    "restore": _one_of(*RESTORES),
    "prefill_step": _at_least(1),
    "kv_bits": _one_of(2, 3, 4, 5, 6, 8),
    "kv_group_size": _one_of(32, 64, 128),
    "max_kv_size": _at_least(5),  # mlx-lm's ring keeps the first four tokens
    "switches": _switches,
    "pinned": _pinned,
}
KEYS = ("model", "adapter", "tokens", "policy", "bank_policy", *_PLAIN)
