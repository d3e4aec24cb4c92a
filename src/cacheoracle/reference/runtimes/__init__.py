"""Find the runtime that the settings name, and its back end."""

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import cast

from cacheoracle.errors import CacheOracleError
from cacheoracle.pin.hub import read_config
from cacheoracle.pin.settings import Settings
from cacheoracle.reference.backend import Backend, load_backend
from cacheoracle.reference.runtimes import custom
from cacheoracle.reference.runtimes.base import Runtime

# For each runtime: its back end's folder, its module there, and its class. A user's own runtime runs on MLX.
_RUNTIMES = {
    "mlx-lm": ("mlx", "runtime", "MlxLm"),
    "mtplx": ("mlx", "mtplx_runtime", "Mtplx"),
    "transformers": ("torch", "runtime", "Transformers"),
}


def backend_for(runtime: str) -> Backend:
    return load_backend(_RUNTIMES[runtime][0] if runtime in _RUNTIMES else "mlx")


def runtime_class(runtime: str) -> type[Runtime]:
    backend, module, name = _RUNTIMES[runtime]
    return cast(type[Runtime], getattr(importlib.import_module(f"cacheoracle.reference.{backend}.{module}"), name))


def load_runtime(folder: Path | None, settings: Settings) -> Runtime:
    # mlx-lm 0.31 would run this file unasked, and so would any runtime that is built on it.
    if folder and (code := read_config(folder).get("model_file")) is not None and not settings.trust_remote_code:
        raise CacheOracleError(
            f"{folder / 'config.json'} asks to run the model's own code, {code}. "
            "Read that file, and if you trust it pass --trust-remote-code."
        )
    factory: Callable[..., Runtime] = runtime_class(settings.runtime) if settings.runtime in _RUNTIMES else custom.load
    return factory(folder, settings)
