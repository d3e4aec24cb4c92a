"""Checks the tables of a TOML or JSON file. Each message names the place, the value found and the value wanted."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

from cacheoracle.errors import CacheOracleError
from cacheoracle.text import close_names


@dataclass(frozen=True)
class Rule:
    """A rule says which values a key may have. `wanted` completes the sentence "Give ..."."""

    wanted: str
    accepts: Callable[[Any], object]

    def called(self, wanted: str) -> "Rule":
        return Rule(wanted, self.accepts)


@cache  # a manifest asks for the same rules for each of its tensors
def text(wanted: str = "text", pattern: str = r"\s*[^\s\0][^\0]*") -> Rule:
    """By default, the text must not be blank or hold a NUL."""
    matches = re.compile(pattern).fullmatch
    return Rule(f"{wanted}, in quotes", lambda value: isinstance(value, str) and matches(value))


@lru_cache(maxsize=64)
def integer(least: int = 0, most: float = math.inf) -> Rule:
    bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
    return Rule(f"a whole number {bounds}", lambda value: type(value) is int and least <= value <= most)


def number(least: float = 0) -> Rule:
    wanted = f"a finite number of at least {least}, without quotes"
    return Rule(wanted, lambda value: type(value) in (int, float) and least <= value < 1e300)


def one_of(*choices: object) -> Rule:
    wanted = f"one of: {', '.join(map(str, choices))}"
    return Rule(wanted, lambda value: any(type(value) is type(choice) and value == choice for choice in choices))


@lru_cache(maxsize=64)
def list_of(item: Rule, least: int = 0) -> Rule:
    return Rule(
        f"a list{' that is not empty' if least else ''}, in which each item is {item.wanted}",
        lambda value: isinstance(value, list | tuple) and len(value) >= least and all(map(item.accepts, value)),
    )


TEXT = text()
ANY_TEXT = Rule("text, in quotes", lambda value: isinstance(value, str))
FLAG = Rule("true or false, without quotes", lambda value: isinstance(value, bool))
TABLE = Rule("a table of keys and values", lambda value: isinstance(value, Mapping))


class Table:
    """A table's keys are read through rules. A key whose value is null counts as absent.

    `where` is the subject of each message. Give `remedy` for a file that a program wrote: messages then end with it,
    and do not ask the user for a value.
    """

    def __init__(self, entries: object, where: object, remedy: str = "") -> None:
        self.where, self.remedy = str(where), remedy
        if not isinstance(entries, Mapping):
            raise self.error(f"is {entries!r:.60}, not a table of keys and values.")
        self.entries: Mapping[str, Any] = entries

    def __contains__(self, key: str) -> bool:
        return self.entries.get(key) is not None

    def need(self, key: str, rule: Rule) -> Any:
        if (value := self.entries.get(key)) is None or not rule.accepts(value):
            raise self.wrong(key, rule.wanted)
        return value

    def get(self, key: str, rule: Rule, default: Any = None) -> Any:
        return default if self.entries.get(key) is None else self.need(key, rule)

    def table(self, key: str) -> "Table":
        """Return the table under `key`, which is empty if the key is absent."""
        return Table(self.get(key, TABLE, {}), f"{self.where}: {key}", self.remedy)

    def tables(self, key: str, wanted: str = "a list of tables") -> list["Table"]:
        """Return the tables listed under `key`. Messages count them from 1."""
        items = self.get(key, Rule(wanted, lambda value: isinstance(value, list)), [])
        return [Table(item, f"{self.where}: {key} {at}", self.remedy) for at, item in enumerate(items, 1)]

    def allow(self, keys: Collection[str]) -> None:
        """Refuse every other key."""
        for key in self.entries:
            if key not in keys:
                close = close_names(key.strip().lower(), keys, 1)
                hint = f"Did you mean {close[0]}?" if close else f"The keys are: {', '.join(keys)}."
                raise self.error(f"has the unknown key {key!r}. {hint}")

    def version(self, newest: int, default: int | None = None) -> int:
        """Return the version of the file's format. Without a `default`, the file must state it."""
        version: int = default if default and "version" not in self else self.need("version", integer(1))
        if version > newest:
            raise CacheOracleError(
                f"{self.where} has version {version}, and this cacheoracle reads up to {newest}. Upgrade cacheoracle."
            )
        return version

    def wrong(self, key: str, wanted: str) -> CacheOracleError:
        found = f"has {key} = {self.entries[key]!r:.60}" if key in self else f"has no {key}"
        return self.error(f"{found}, and needs {wanted}." if self.remedy else f"{found}. Give {wanted}.")

    def error(self, fault: str) -> CacheOracleError:
        return CacheOracleError(f"{self.where} {fault} {self.remedy}".rstrip())
