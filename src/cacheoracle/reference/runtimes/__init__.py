"""What runs the model: mlx-lm, MTPLX, or the user's own."""

import importlib
from pathlib import Path

from cacheoracle.errors import CacheOracleError
from cacheoracle.pin.hub import read_config
from cacheoracle.pin.settings import Settings
from cacheoracle.reference.runtimes.base import Runtime

_RUNTIMES = {"mlx-lm": ("mlx_lm", "MlxLm"), "mtplx": ("mtplx", "Mtplx")}


def load_runtime(folder: Path | None, settings: Settings) -> Runtime:
    # mlx-lm 0.31 would run this file unasked, and so would any runtime that is built on it.
    if folder and (code := read_config(folder).get("model_file")) is not None and not settings.trust_remote_code:
        raise CacheOracleError(
            f"{folder / 'config.json'} asks to run the model's own code, {code}. "
            "Read that file, and if you trust it pass --trust-remote-code."
        )
    module, factory = _RUNTIMES.get(settings.runtime, ("custom", "load"))
    runtime: Runtime = getattr(importlib.import_module(f"{__name__}.{module}"), factory)(folder, settings)
    return runtime
