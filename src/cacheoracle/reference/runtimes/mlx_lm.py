"""This is the import path that docs/reference.md gives for `MlxLm`. It imports MLX only when the class is used."""

from cacheoracle.reference.runtimes import runtime_class


def __getattr__(name: str) -> object:
    if name != "MlxLm":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return runtime_class("mlx-lm")
