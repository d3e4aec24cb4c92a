"""Token ids and layer numbers, as users write them."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from cacheoracle.errors import CacheOracleError
from cacheoracle.files import parse_json, read_text

_MOST_TOKEN = 2**31 - 1
_MOST_LAYER = 100_000
_TOKEN_KEYS = ("tokens", "input_ids", "ids", "token_ids", "prompt_tokens")
# As PyTorch, NumPy and MLX print an array, alone or as the `input_ids` of a tokenizer's output.
_PRINTED = re.compile(
    r"(?P<dict>\{'input_ids':\s*)?(?:[a-z.]+\(\s*)?(?P<list>\[[^a-z'\"()]*\])(?:\s*,\s*[a-z]+=[^,()]+)*\)?(?(dict).*\})",
    re.DOTALL,
)


def parse_tokens(text: str, folder: Path = Path()) -> tuple[int, ...]:
    """Parse `1,2,3`, or read the file with that name, which holds such a list, a JSON list or a plan."""
    if re.fullmatch(r"[-+0-9,.\s\[\]]*", text) and not os.path.isfile(folder / text):  # noqa: PTH113 (never raises)
        where = f"The token list {text[:40]!r}"
        return _one_prompt(_prompts(text, where), where, None)
    path = folder / os.path.expanduser(text)  # noqa: PTH111 (never raises)
    if not os.path.exists(path):  # noqa: PTH110
        raise CacheOracleError(f"{text[:200]!r} is neither a list of token ids, such as 1,2,3, nor a file.")
    return read_tokens(path)


def read_tokens(path: Path, sequence: int | None = None) -> tuple[int, ...]:
    """Read the ids in a file. `sequence` picks one prompt where the file holds a batch."""
    return _one_prompt(_prompts(read_text(path), str(path)), str(path), sequence)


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


def _one_prompt(prompts: list[Any], where: str, sequence: int | None) -> tuple[int, ...]:
    if len(prompts) > 1 and (sequence is None or sequence >= len(prompts)):
        way_out = "Keep one, or pick one of a dump's with --sequence" if sequence is None else "Correct --sequence"
        raise CacheOracleError(f"{where} holds {len(prompts):,} prompts, which are counted from 0. {way_out}.")
    ids = prompts[sequence if sequence and len(prompts) > 1 else 0]
    if isinstance(ids, list):  # some JSON writers have one type of number, and write 46 as 46.0
        ids = [int(token) if type(token) is float and token.is_integer() else token for token in ids]
    return checked_tokens(ids, where)


def _prompts(text: str, where: str) -> list[Any]:
    # A comment may follow the ids on their line, unless it could be part of a quoted text.
    text = re.sub(r"""(?m)^([^'"#/\n]*)(?:#|//).*""", r"\1", text)
    text = re.sub(r"np\.u?int[0-9]+\(([0-9]+)\)", r"\1", text.strip())
    if printed := _PRINTED.fullmatch(text):
        text = printed["list"]
        if "..." in text:
            raise CacheOracleError(f"{where} was printed with ... in place of some ids. Print it with .tolist().")
        # NumPy prints no commas, and Rust prints one after the last id.
        text = re.sub(r",(?=\s*\])", "", text) if "," in text else re.sub(r"(?<=[0-9\]])\s+(?=[0-9\[-])", ",", text)
    elif not text.startswith(("[", "{")):
        return [_plain_list(text, where)]
    document = parse_json(text, where)
    if isinstance(document, dict) and (found := [document[key] for key in _TOKEN_KEYS if key in document]):
        if any(ids != found[0] for ids in found):
            raise CacheOracleError(f"{where} has different lists under several of {', '.join(_TOKEN_KEYS)}. Keep one.")
        document = found[0]
    is_batch = isinstance(document, list) and document and all(isinstance(row, list) for row in document)
    return document if is_batch else [document]


def _plain_list(text: str, where: str) -> list[int | str]:
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if not all(line.endswith(",") for line in lines[:-1]) and any(re.search(r"[,\s]", line) for line in lines):
        raise CacheOracleError(
            f"{where} has several lines of several fields, so it may be a table or several prompts. "
            "Give the ids of one prompt: on one line, one to a line, or as a JSON list."
        )
    # One trailing comma is harmless, but two in a row stand where an id was lost. A leading zero is half of 1,024.
    words = re.split(r"\s*,\s*|\s+", text.removesuffix(",").rstrip()) if text else []
    return [int(word) if re.fullmatch("0|[1-9][0-9]{0,9}", word) else word for word in words]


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
