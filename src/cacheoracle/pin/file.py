"""Reads cacheoracle.toml."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cacheoracle.errors import CacheOracleError
from cacheoracle.files import read_text
from cacheoracle.pin.location import locate_pin
from cacheoracle.pin.overlay import RULES, overlay
from cacheoracle.pin.settings import Settings
from cacheoracle.schema import TABLE, Table

PIN_VERSION = 1
OWN_TABLES = ("reference", "switches", "pinned")
OTHER_TABLES = ("native", "gate")  # parsed by the parts that use them


@dataclass(frozen=True)
class Pin:
    path: Path
    settings: Settings
    tables: Mapping[str, Any]  # the whole file, as TOML gives it


def find_pin() -> Pin | None:
    path = locate_pin()
    return None if path is None else read_pin(path)


def read_pin(path: Path) -> Pin:
    path = path.absolute()
    tables = parse_toml(read_text(path), path)
    if not tables.keys() - {"version"}:
        raise CacheOracleError(f"{path} pins nothing. Write it with `cacheoracle init --force MODEL`, or remove it.")
    document = Table(tables, path)
    document.version(PIN_VERSION, default=1)
    if stray := [key for key in tables if key in RULES and key not in OWN_TABLES]:
        raise CacheOracleError(f"{path} has {stray[0]} outside any table. Move it under [reference].")
    document.allow(("version", *OWN_TABLES, *OTHER_TABLES))
    reference = document.get("reference", TABLE.called("a table: write [reference], with its keys below"), {})
    Table(reference, f"{path}: [reference]").allow([key for key in RULES if key not in OWN_TABLES])
    table = reference | {key: tables[key] for key in ("switches", "pinned") if key in tables}
    return Pin(path, overlay(Settings(origin=str(path)), table, str(path), path.parent), tables)


def parse_toml(text: str, path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise CacheOracleError(f"{path} is not valid TOML ({error}). Correct it.") from None
