"""Intercept the calls of a model's modules and functions. Every patch is undone on the way out."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from cacheoracle.reference.backend import is_array
from cacheoracle.reference.logical import DeviceArray


@dataclass(frozen=True, eq=False)
class Call:
    target: Any  # the module or the function
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    options: Mapping[str, Any]

    def __call__(self) -> Any:
        return self.function(*self.arguments, **self.options)

    @property
    def arrays(self) -> list[DeviceArray]:
        return [each for each in (*self.arguments, *self.options.values()) if is_array(each)]


def is_float(array: DeviceArray) -> bool:
    return "float" in str(array.dtype)


def layers_of(model: Any) -> dict[str, Any]:
    """The decoder layers by their names in a dump: the trunk's, then an MTP head's."""
    head = getattr(getattr(model, "language_model", model), "mtp", None)
    return named_layers(getattr(model, "layers", ()), getattr(head, "layers", ()))


def named_layers(trunk: Iterable[Any], head: Iterable[Any]) -> dict[str, Any]:
    stacks = ("layers", trunk), ("mtp.layers", head)
    return {f"{prefix}.{at}": layer for prefix, stack in stacks for at, layer in enumerate(stack) if layer is not None}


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
def around_modules(modules: Iterable[Any], handle: Callable[[Call], Any]) -> Iterator[None]:
    """`handle` gets every call of these modules' classes, and makes it.

    The classes are patched, not the instances: a runtime may choose a kernel by a module's exact type.
    """

    def wrapped(original: Any) -> Callable[..., Any]:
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
                stack.enter_context(patched(kind, "__call__", wrapped(original)))
        yield


@contextmanager
def around_function(owner: Any, name: str, handle: Callable[[Call], Any]) -> Iterator[None]:
    original = getattr(owner, name)

    def call(*arguments: Any, **options: Any) -> Any:
        return handle(Call(original, original, arguments, options))

    with patched(owner, name, call):
        yield
