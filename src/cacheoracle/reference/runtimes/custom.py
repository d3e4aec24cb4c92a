"""Load the user's own runtime, named as `module:factory` or `path/to/file.py:factory`."""

import functools
import importlib
import inspect
import sys
from pathlib import Path
from typing import Any

from cacheoracle.errors import CacheOracleError
from cacheoracle.pin.environment import runtime_source
from cacheoracle.pin.hub import read_config
from cacheoracle.pin.settings import Settings
from cacheoracle.reference.logical import DeviceArray
from cacheoracle.reference.runtimes.base import Runtime

_REQUIRED = ("make_cache", "forward")
_OPTIONAL = ("trim", "snapshot", "restore", "save", "load", "model", "config")


def load(folder: Path | None, settings: Settings) -> Runtime:
    factory = _factory(settings)
    try:
        inspect.signature(factory).bind(folder, settings)
    except TypeError:
        raise CacheOracleError(f"{settings.runtime} must be callable as factory(folder, settings).") from None
    made = factory(folder, settings)
    if lacking := [name for name in _REQUIRED if not callable(getattr(made, name, None))]:
        raise CacheOracleError(
            f"{settings.runtime} returned a {type(made).__name__}, which has no {lacking[0]}. "
            "A runtime needs make_cache() and forward(ids, cache)."
        )
    return made if isinstance(made, Runtime) else _Completed(made, folder)


class _Completed(Runtime):
    """This wraps any object with the required methods. The methods that it lacks keep their defaults."""

    def __init__(self, own: Any, folder: Path | None) -> None:
        self._own = own
        self.config = read_config(folder) if folder else {}
        vars(self).update({name: getattr(own, name) for name in _OPTIONAL if hasattr(own, name)})

    def make_cache(self) -> list[Any]:
        cache: list[Any] = self._own.make_cache()
        return cache

    def forward(self, ids: DeviceArray, cache: list[Any]) -> Any:
        return self._own.forward(ids, cache)

    def tokenize(self, text: str, further: bool = False) -> list[int]:
        return list(getattr(self._own, "tokenize", super().tokenize)(text, further))


def _factory(settings: Settings) -> Any:
    name, _, attribute = settings.runtime.rpartition(":")
    source = runtime_source(settings.runtime, settings.folder).resolve()
    if str(source.parent) not in sys.path:
        sys.path.append(str(source.parent))
    name = source.stem if name.endswith(".py") else name
    top = importlib.import_module(name.partition(".")[0])
    # The pin holds the digest of `source`, so that must be what runs.
    if source not in [Path(place).resolve() for place in getattr(top, "__path__", [getattr(top, "__file__", "")])]:
        raise CacheOracleError(f"{source} has the name of another module, {top.__name__}. Rename it.")
    try:
        return functools.reduce(getattr, attribute.split("."), importlib.import_module(name))
    except AttributeError:
        raise CacheOracleError(f"The module {name} has no {attribute}. Check the name after the colon.") from None
