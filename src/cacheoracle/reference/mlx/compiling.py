"""Switch `mx.compile` off for a while."""

from collections.abc import Iterator
from contextlib import contextmanager

import mlx.core as mx


@contextmanager
def uncompiled() -> Iterator[None]:
    """Inside this context, functions under `mx.compile` run their Python, operation by operation."""
    was_enabled = _compiles()
    mx.disable_compile()
    try:
        yield
    finally:
        if was_enabled:
            mx.enable_compile()


def _compiles() -> bool:
    """Say whether compiling is on. MLX has no getter, but a compiled function runs its Python only once."""
    calls: list[None] = []
    compiled = mx.compile(lambda: calls.append(None))
    compiled()
    compiled()
    return len(calls) < 2
