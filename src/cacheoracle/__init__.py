"""Compare an inference engine's KV cache with a reference, bit for bit.

The names in `__all__` and `cacheoracle.testing` are the public API. Every other module is internal.
"""

import importlib
from typing import TYPE_CHECKING

from cacheoracle._version import __version__

if TYPE_CHECKING:
    from cacheoracle.api import (
        CacheOracleError,
        Dump,
        Recorder,
        Result,
        Tensor,
        check,
        diff,
        load,
        render,
        save,
        snapshot,
        weights,
    )

__all__ = [
    "CacheOracleError",
    "Dump",
    "Recorder",
    "Result",
    "Tensor",
    "__version__",
    "check",
    "diff",
    "load",
    "render",
    "save",
    "snapshot",
    "weights",
]

if not TYPE_CHECKING:
    # The function `weights` shares its name with a package, which would take its place when it is first imported.
    importlib.import_module("cacheoracle.weights")
    del weights

    def __getattr__(name: str) -> object:
        """Imports the API on first use, so that a command pays only for what it needs."""
        if name not in __all__:
            raise AttributeError(f"module 'cacheoracle' has no attribute {name!r}")
        from cacheoracle import api

        return getattr(api, name)

    def __dir__() -> list[str]:
        return __all__
