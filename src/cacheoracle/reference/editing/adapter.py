"""What editing needs from a framework, beyond its `Backend`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

from cacheoracle.reference.calls import Call
from cacheoracle.reference.editing.operations import Operation, Weight
from cacheoracle.reference.logical import DeviceArray
from cacheoracle.reference.session import Reference
from cacheoracle.tensors.dtypes import Array, DType

Change = Callable[[], AbstractContextManager[Any]]  # alters the model for as long as it is entered


class Interceptor(Protocol):
    """The running forward pass, as an adapter's hooks see it."""

    dtype: DType

    def on_module(self, call: Call) -> Any: ...

    def on_tied_head(self, call: Call) -> Any:
        """Handle an embedding that is used as the head. The call's target is the embedding."""

    def on_function(
        self,
        kind: type[Operation],
        name: str,
        build: Callable[[], Operation],
        original: Callable[[], DeviceArray],
        convert: Callable[[Array], DeviceArray],
    ) -> DeviceArray:
        """Return `original()`, or where this operation is edited, `convert` of what the edited one computes."""


class Adapter(ABC):
    slow_products = False  # NumPy multiplies matrices faster than the framework does on this device

    def __init__(self, reference: Reference) -> None:
        self.reference = reference

    @abstractmethod
    def to_numpy(self, array: DeviceArray) -> Array:
        """Return the values, with floats as float32. The result must not be written to."""

    @abstractmethod
    def from_numpy(self, numbers: Array, like: DeviceArray) -> DeviceArray:
        """Return the numbers in the dtype, and on the device, of another array."""

    @abstractmethod
    def keep(self, array: DeviceArray) -> DeviceArray:
        """Return an array that keeps these values when the model later changes the given one in place."""

    @abstractmethod
    def linear_weight(self, module: Any) -> Weight | None:
        """Return the stored weight of a plain linear module, dequantized. Return None for any other module."""

    @abstractmethod
    def embedding_weight(self, module: Any) -> Weight | None:
        """Return the table of a plain embedding module. Return None for any other module."""

    @abstractmethod
    def intercepting(self, interceptor: Interceptor, modules: Iterable[Any]) -> AbstractContextManager[Any]:
        """Pass the calls of these modules, and of attention, RoPE and selections, to the interceptor."""

    @abstractmethod
    def casting(self, modules: Iterable[Any], dtype: DType, rounding: DType | None) -> AbstractContextManager[Any]:
        """Give these modules' own parameters the dtype for a while, after rounding them to `rounding`."""

    @abstractmethod
    def with_config(self, changes: Mapping[str, Any]) -> Change | None:
        """Return what turns the model into one with another config. A value of None removes its key.

        Return None if that changes nothing, or if no such model can be built.
        """

    def named_modules(self, module: Any) -> list[tuple[str, Any]]:
        """Return a module and those inside it, by their paths. An adapter may add some that stand for bare weights."""
        return list(module.named_modules())

    def routes(self) -> dict[str, Change]:
        """Return other correct ways to compute the model on this framework's kernels, each by its description."""
        return {}

    def any_dtype(self) -> AbstractContextManager[Any]:
        """Emulate the kernels that the device lacks for some dtype."""
        return nullcontext()

    def use_true_float32(self) -> None:
        """Keep a GPU from rounding float32 operands to TF32, unless the pin asks for that."""
        if allow := self.reference.backend.allow_tf32:
            allow(bool(self.reference.settings.tf32))

    def make_cache(self) -> list[Any]:
        """Return an empty cache that keeps every row of one forward."""
        cache, size = self.reference.runtime.make_cache(), self.reference.settings.max_kv_size
        return self.reference.backend.limit_cache(cache, size) if size else cache

    def all_to_numpy(self, arrays: Collection[DeviceArray]) -> list[Array]:
        """Convert several arrays with one wait for the device."""
        self.reference.backend.evaluate(list(arrays))
        return [self.to_numpy(array) for array in arrays]
