"""Standing between a model's modules and their callers."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from cacheoracle.reference.mlx.arrays import MxArray
from cacheoracle.reference.mlx.patching import patched


@dataclass(frozen=True, eq=False)
class Call:
    target: Any  # the module or the function
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    options: Mapping[str, Any]

    def __call__(self) -> Any:
        return self.function(*self.arguments, **self.options)

    @property
    def arrays(self) -> list[MxArray]:
        return [each for each in (*self.arguments, *self.options.values()) if isinstance(each, mx.array)]


def is_float(array: MxArray) -> bool:
    return bool(mx.issubdtype(array.dtype, mx.floating))


def layers_of(model: Any) -> dict[str, Any]:
    """The decoder layers by their names in a dump: the trunk's, then an MTP head's."""
    head = getattr(getattr(model, "language_model", model), "mtp", None)
    return named_layers(getattr(model, "layers", ()), getattr(head, "layers", ()))


def named_layers(trunk: Iterable[Any], head: Iterable[Any]) -> dict[str, Any]:
    stacks = ("layers", trunk), ("mtp.layers", head)
    return {f"{prefix}.{at}": layer for prefix, stack in stacks for at, layer in enumerate(stack) if layer is not None}


@contextmanager
def around_modules(modules: Iterable[Any], handle: Callable[[Call], Any]) -> Iterator[None]:
    """`handle` gets every call of these modules' classes, and makes it.

    The classes are patched, not the instances: a runtime may choose a kernel by a module's exact type.
    """

    def standing_in(original: Any) -> Callable[..., Any]:
        @functools.wraps(original)
        def call(module: Any, /, *arguments: Any, **options: Any) -> Any:
            bound = original.__get__(module, type(module)) if hasattr(original, "__get__") else original
            return handle(Call(module, bound, arguments, options))

        return call

    originals = {
        kind: next((vars(base)["__call__"] for base in kind.__mro__ if "__call__" in vars(base)), None)
        for kind in map(type, modules)
    }
    with ExitStack() as stack:
        for kind, original in originals.items():
            if original is not None:
                stack.enter_context(patched(kind, "__call__", standing_in(original)))
        yield


@contextmanager
def around_function(owner: Any, name: str, handle: Callable[[Call], Any]) -> Iterator[None]:
    original = getattr(owner, name)

    def call(*arguments: Any, **options: Any) -> Any:
        return handle(Call(original, original, arguments, options))

    with patched(owner, name, call):
        yield
