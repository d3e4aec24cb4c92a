"""Temporary changes to MLX and to a model's classes. Each is undone on the way out, whatever happened inside."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx


@contextmanager
def patched(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    """`owner` is a class or a module. An attribute that it only inherited is inherited again afterwards."""
    absent = object()
    original = vars(owner).get(name, absent)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if original is absent:
            delattr(owner, name)
        else:
            setattr(owner, name, original)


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
