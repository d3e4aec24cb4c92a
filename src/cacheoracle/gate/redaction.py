"""Keeping this machine's paths and the environment's secrets out of what gets committed."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_SECRET_NAME = re.compile(r"(TOKEN|SECRETS?|PASSWORD|PASSWD|CREDENTIALS?|KEY|(^|_)(AUTH|PASS|PAT|COOKIE|DSN))(_|$)")
_LOGIN_IN_URL = re.compile(r"(?<=://)[^/\s@]+@")
_OPAQUE = re.compile(r"[^\s/][^\s]{15,}")
_SHORTEST_SECRET = 6


class Redactor:
    def __init__(self, root: Path, environment: Mapping[str, str] = os.environ) -> None:
        self._root = root
        self._secrets = {
            line: name
            for name, value in environment.items()
            if _SECRET_NAME.search(name.upper())
            for line in value.splitlines()
            if len(line) >= _SHORTEST_SECRET
        }
        self._opaque = {value: name for name, value in environment.items() if _OPAQUE.fullmatch(value)}
        self._places: list[tuple[re.Pattern[str], str]] = []
        self.shorten(root, ".")
        self.shorten(Path(environment.get("HOME", "/")), "~")

    def shorten(self, folder: Path, short: str | None = None) -> None:
        """Write this folder as `short` from now on, or else as its path from the project."""
        if folder.is_absolute() and folder.parent != folder:
            pattern = re.compile(rf"(?<![\w./-]){re.escape(str(folder))}(?![\w-]|\.\w)")
            self._places.append((pattern, short or os.path.relpath(folder, self._root)))
            self._places.sort(key=lambda place: -len(place[0].pattern))

    def text(self, text: str) -> str:
        return self.paths(_LOGIN_IN_URL.sub("[redacted]@", _replaced(text, self._secrets)))

    def paths(self, text: str) -> str:
        for pattern, short in self._places:
            text = pattern.sub(short.replace("\\", r"\\"), text)
        return re.sub(r"(?<![\w./])\./(?=\.cacheoracle/)", "", text)

    def log(self, text: str) -> str:
        """A command may print any variable, so here every long value goes, whatever its name."""
        return self.text(_replaced(text, self._opaque | self._secrets))

    def document(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self.document(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.document(item) for item in value]
        return self.text(value) if isinstance(value, str) and ("/" in value or self._secrets) else value


def _replaced(text: str, names: Mapping[str, str]) -> str:
    for value in sorted(filter(text.__contains__, names), key=len, reverse=True):
        text = text.replace(value, f"[{names[value]}]")
    return text
