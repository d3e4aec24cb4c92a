"""Token ids and layer numbers, as users write them."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from cacheoracle.errors import CacheOracleError
from cacheoracle.files import parse_json, read_text

_MOST_TOKEN = 2**31 - 1
_MOST_LAYER = 100_000


def parse_tokens(text: str, folder: Path = Path()) -> tuple[int, ...]:
    """Parse `1,2,3`, or read the file with that name, which holds such a list, a JSON list or a plan."""
    if re.fullmatch(r"[-+0-9,.\s\[\]]*", text) and not os.path.isfile(folder / text):  # noqa: PTH113 (never raises)
        return _from_text(text, f"The token list {text[:40]!r}")
    path = folder / os.path.expanduser(text)  # noqa: PTH111 (never raises)
    if not os.path.exists(path):  # noqa: PTH110
        raise CacheOracleError(f"{text[:200]!r} is neither a list of token ids, such as 1,2,3, nor a file.")
    return _from_text(read_text(path), str(path))


def checked_tokens(ids: object, where: str) -> tuple[int, ...]:
    if not isinstance(ids, list | tuple):
        raise CacheOracleError(f"{where} is not a list of token ids. Write one such as [1, 2, 3].")
    if not ids:
        raise CacheOracleError(f"{where} holds no token. Give at least one id.")
    for position, token in enumerate(ids):
        if type(token) is not int or not 0 <= token <= _MOST_TOKEN:
            raise CacheOracleError(
                f"{where} has {token!r:.40} at position {position}, which is no token id. "
                "Ids are whole numbers from 0, in one flat list."
            )
    return tuple(ids)


def _from_text(text: str, where: str) -> tuple[int, ...]:
    text = text.strip()
    if text.startswith(("[", "{")):
        document = parse_json(text, where)
        return checked_tokens(document.get("tokens") if isinstance(document, dict) else document, where)
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if not all(line.endswith(",") for line in lines[:-1]) and any(re.search(r"[,\s]", line) for line in lines):
        raise CacheOracleError(
            f"{where} has several lines of several fields, so it may be a table or several prompts. "
            "Give the ids of one prompt: on one line, one to a line, or as a JSON list."
        )
    # One trailing comma is harmless, but two in a row stand where an id was lost. A leading zero is half of 1,024.
    words = re.split(r"\s*,\s*|\s+", text.removesuffix(",").rstrip()) if text else []
    return checked_tokens([int(word) if re.fullmatch("0|[1-9][0-9]{0,9}", word) else word for word in words], where)


def parse_layers(specs: Iterable[str]) -> frozenset[int]:
    """Parse `35`, `0-3` (both ends included) and lists of those."""
    layers: set[int] = set()
    for spec in (part.strip() for text in specs for part in text.split(",")):
        match = re.fullmatch("([0-9]{1,9})(?:-([0-9]{1,9}))?", spec)
        first, last = (int(match[1]), int(match[2] or match[1])) if match else (1, 0)
        if not first <= last <= _MOST_LAYER:
            raise CacheOracleError(f"{spec!r} names no layer. Give a number from 0, or a range such as 0-3.")
        layers.update(range(first, last + 1))
    return frozenset(layers)
