"""Reading a table that a user wrote, with a message for every way in which it can be wrong."""

import difflib
import math
from collections.abc import Collection
from typing import Any

from cacheoracle.errors import CacheOracleError


class Table:
    def __init__(self, entries: object, where: str) -> None:
        if not isinstance(entries, dict):
            raise CacheOracleError(f"{where} is {entries!r:.60}, not a table. Write it as lines of key = value.")
        self.where = where
        self.entries: dict[str, Any] = {key.replace("-", "_"): value for key, value in entries.items()}
        if len(self.entries) < len(entries):
            raise self.error("gives a key twice, with - and with _. Remove one.")

    def __contains__(self, key: str) -> bool:
        return key in self.entries

    def error(self, fault: str) -> CacheOracleError:
        return CacheOracleError(f"{self.where} {fault}")

    def wrong(self, key: str, wanted: str) -> CacheOracleError:
        found = f"has {key} = {self.entries[key]!r:.60}" if key in self else f"has no {key}"
        return self.error(f"{found}. Give {wanted}.")

    def allow(self, keys: Collection[str]) -> None:
        for key in self.entries:
            if key not in keys:
                close = difflib.get_close_matches(key.lower(), keys, 1)
                way_out = f"Did you mean {close[0]}?" if close else f"It takes: {', '.join(keys)}."
                raise self.error(f"has the unknown key {key!r}. {way_out}")

    def text(self, key: str, wanted: str) -> str:
        value = self.entries.get(key)
        if not isinstance(value, str) or not value.strip() or "\0" in value:
            raise self.wrong(key, f"{wanted}, in quotes")
        return value.strip()

    def optional_text(self, key: str, wanted: str) -> str | None:
        return self.text(key, wanted) if key in self else None

    def texts(self, key: str, example: str) -> tuple[str, ...]:
        """Empty only where the key is absent. One text may stand for a list of one."""
        if key not in self:
            return ()
        value = self.entries[key]
        items = value if isinstance(value, list) else [value]
        if not items or not all(isinstance(item, str) and item.strip() for item in items):
            raise self.wrong(key, f'a list that is not empty, as in ["{example}"]')
        return tuple(dict.fromkeys(item.strip() for item in items))

    def number(self, key: str, wanted: str = "a number that is not negative") -> float | None:
        value = self.entries.get(key)
        if value is not None and (type(value) not in (int, float) or not 0 <= value < math.inf):
            raise self.wrong(key, f"{wanted}, without quotes")
        return value

    def flag(self, key: str) -> bool:
        value = self.entries.get(key, False)
        if not isinstance(value, bool):
            raise self.wrong(key, "true or false, without quotes")
        return value

    def table(self, key: str) -> dict[str, Any]:
        value = self.entries.get(key, {})
        if not isinstance(value, dict):
            raise self.wrong(key, f"a table, under [gate.{key}]")
        return value
