"""Find an operation's function, its constants and the names of its array arguments, from what a user writes."""

import ast
import difflib
import gc
import importlib
import inspect
import re
import runpy
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from cacheoracle.errors import CacheOracleError

Function = Callable[..., Any]
ARRAY = object()  # among the constants, the place of an array

_HOMES = {
    "mlx.core": mx,
    "mlx.nn": nn,
    "mlx.core.fast": mx.fast,
    "mlx.nn.losses": nn.losses,
    "mlx.core.linalg": mx.linalg,
}
_SPELLINGS = {"mx": "mlx.core", "core": "mlx.core", "nn": "mlx.nn", "mx.fast": "mlx.core.fast"}
# These act on files or on the process, so calling them with arrays tests nothing.
_NOT_OPERATIONS = re.compile(r"(save|load|export|import|set_|reset_|clear_|new_|enable_|disable_|eval|async_).*")


def find_function(name: str) -> tuple[str, Function]:
    """Return the operation's full name, and its function or layer class."""
    if ":" in name:
        return name, _users_function(name)
    prefix, _, word = name.rpartition(".")
    prefix = _SPELLINGS.get(prefix, prefix).replace("mx.", "mlx.core.")
    homes = {path: home for path, home in _HOMES.items() if not prefix or f".{path}".endswith(f".{prefix}")}
    for path, home in homes.items():
        if _is_operation(home, word):
            return f"{path}.{word}", getattr(home, word)
    known = sorted({each for home in _HOMES.values() for each in dir(home) if _is_operation(home, each)})
    close = difflib.get_close_matches(word, known)
    hint = f"Did you mean {' or '.join(close)}?" if close else "For a function of your own, write module:function."
    raise CacheOracleError(f"{name} is no operation of mlx.core or mlx.nn. {hint}")


def parse_constants(texts: Sequence[str]) -> tuple[list[Any], dict[str, Any]]:
    positional: list[Any] = []
    keywords: dict[str, Any] = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not (equals and key.isidentifier()):
            positional.append(ARRAY if text == "_" else _constant(text))
        elif key in keywords:
            raise CacheOracleError(f"--arg gives {key} twice. Remove one.")
        else:
            keywords[key] = _constant(value)
    return positional, keywords


def required_parameters(function: Function) -> list[str]:
    """Return the positional parameters without a default. MLX's functions state them only in their docstrings."""
    if isinstance(function, mx.custom_function):  # it shows the function that it wraps only to the garbage collector
        function = next(
            (each for each in gc.get_referents(function) if callable(each) and not isinstance(each, type)), function
        )
    try:
        parameters = inspect.signature(function).parameters.values()
        kinds = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
        if names := [each.name for each in parameters if each.kind in kinds and each.default is each.empty]:
            return names
    except (TypeError, ValueError):
        pass
    try:
        definition = ast.parse(f"def {(function.__doc__ or '').splitlines()[0]}: ...").body[0]
    except (SyntaxError, IndexError):
        return []
    assert isinstance(definition, ast.FunctionDef)
    names = [each.arg for each in (*definition.args.posonlyargs, *definition.args.args)]
    return names[: len(names) - len(definition.args.defaults)]


@contextmanager
def _importable(folder: Path) -> Iterator[None]:
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(str(folder))


def _users_function(name: str) -> Function:
    module, _, attribute = name.rpartition(":")
    first, *rest = attribute.split(".")
    try:
        with _importable(Path(module).resolve().parent if module.endswith(".py") else Path.cwd()):
            names = runpy.run_path(module) if module.endswith(".py") else vars(importlib.import_module(module))
    except (Exception, SystemExit) as error:
        raise CacheOracleError(
            f"{module} cannot be imported ({type(error).__name__}: {error}). "
            "Give a module that Python finds from this folder, or the path of a .py file."
        ) from None
    function: Function | None = reduce(lambda owner, word: getattr(owner, word, None), rest, names.get(first))
    if not callable(function):
        raise CacheOracleError(f"{module} has no function {attribute}. Check the name after the colon.")
    return function


def _is_operation(home: object, word: str) -> bool:
    found = None if word.startswith("_") or _NOT_OPERATIONS.fullmatch(word) else getattr(home, word, None)
    return issubclass(found, nn.Module) if isinstance(found, type) else callable(found)


def _constant(text: str) -> Any:
    """Parse a Python literal, a float such as inf, or a dtype's name. Anything else stays text."""
    if text.lower() in ("true", "false", "none"):
        text = text.capitalize()
    for read in (ast.literal_eval, float):
        try:
            return read(text)
        except (ValueError, SyntaxError, TypeError, RecursionError):
            pass
    return getattr(mx, text) if isinstance(getattr(mx, text, None), mx.Dtype) else text
