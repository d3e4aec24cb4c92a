"""The requests that are batched: made from the prompt, or read from a file."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cacheoracle import schema
from cacheoracle.errors import CacheOracleError
from cacheoracle.experiments.invariance.tokens import changed, repeated
from cacheoracle.files import parse_json, read_text

MOST_REQUESTS = 64
_FORMS = 'Give a JSON list with one entry per request: token ids such as [1, 2, 3], or a prompt such as "Hello".'


def from_prompt(prompt: Sequence[int]) -> list[list[int]]:
    """Return the prompt, a shorter request and a longer one, each with other tokens."""
    shorter, longer = len(prompt) // 2, len(prompt) + 5
    return [list(prompt), changed(prompt[:shorter], prompt, 1), changed(repeated(prompt, longer), prompt, 2)]


def read_requests(path: Path) -> list[list[int] | str]:
    """Read a JSON list or JSON Lines. A request is ids, a prompt, or an object with `tokens` or `prompt`."""
    text = read_text(path)
    lines = [(number, line) for number, line in enumerate(re.split(r"\r\n?|\n", text), 1) if line.strip()]
    try:
        entries = parse_json(text, path)
    except CacheOracleError as error:
        try:
            parse_json(lines[0][1] if lines else "", path)  # JSON Lines begin with a whole value
        except CacheOracleError:
            raise CacheOracleError(f"{error} {_FORMS}") from None
        entries = [parse_json(line, f"Line {number} of {path}") for number, line in lines]
    if isinstance(entries, dict) and "requests" in entries:
        entries = entries["requests"]
    if not isinstance(entries, list):
        raise CacheOracleError(f"{path} holds no list of requests. {_FORMS}")
    requests = [_request(entry, f"Entry {number} of {path}") for number, entry in enumerate(entries, 1)]
    if not 2 <= len(requests) <= MOST_REQUESTS:
        raise CacheOracleError(f"A batch needs 2 to {MOST_REQUESTS} requests, and {path} holds {len(requests):,}.")
    return requests


def _request(entry: Any, where: str) -> list[int] | str:
    request: Any = entry.get("tokens", entry.get("prompt")) if isinstance(entry, dict) else entry
    if isinstance(request, str) and request:
        declared = isinstance(entry, dict) and "prompt" in entry
        if not declared and re.fullmatch(r"\s*[0-9]+([\s,]+[0-9]+)+\s*", request):
            raise CacheOracleError(
                f'{where} is text that looks like token ids. Write them as a list, or the text as {{"prompt": ...}}.'
            )
        return request
    if schema.list_of(schema.integer(0, 2**31 - 1), least=1).accepts(request):
        return list(request)
    raise CacheOracleError(f"{where} is {entry!r:.60}, which is no request. {_FORMS}")
