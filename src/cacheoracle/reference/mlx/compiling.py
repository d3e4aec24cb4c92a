"""Switch `mx.compile` off for a while."""

from collections.abc import Iterator
from contextlib import contextmanager

import mlx.core as mx


@contextmanager
def uncompiled() -> Iterator[None]:
    """Functions under `mx.compile` run their Python, operation by operation."""
    was_enabled = _compiles()
    mx.disable_compile()
    try:
        yield
    finally:
        if was_enabled:
            mx.enable_compile()


def _compiles() -> bool:
    """MLX has no getter for this switch, but a compiled function runs its Python only once."""
    calls: list[None] = []

    def count() -> None:
        calls.append(None)

    compiled = mx.compile(count)
    compiled()
    compiled()
    return len(calls) < 2
