"""The import path that docs/runtimes.md gives for `MlxLm`. MLX is imported only when the class is asked for."""

from cacheoracle.reference.runtimes import runtime_class


def __getattr__(name: str) -> object:
    if name != "MlxLm":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return runtime_class("mlx-lm")
