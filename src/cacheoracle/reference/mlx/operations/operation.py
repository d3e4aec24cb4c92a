"""Run one operation in the dtype under test on the chosen device, and in float64 on the CPU."""

import copy
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from types import FrameType
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten, tree_unflatten

from cacheoracle.errors import CacheOracleError
from cacheoracle.reference.mlx.arrays import choose_device, from_bits, to_bits
from cacheoracle.reference.mlx.compiling import uncompiled
from cacheoracle.reference.mlx.operations.lookup import ARRAY, find_function, parse_constants, required_parameters
from cacheoracle.tensors.dtypes import FLOAT32, FLOAT64, Array, DType
from cacheoracle.tensors.dump import Tensor


@dataclass(frozen=True)
class Named:
    """This is all that a fresh process needs to find the same operation."""

    name: str
    constants: Sequence[str] = ()
    backward: str | None = None  # takes the incoming gradient and then the forward's arguments
    inverse: str | None = None  # takes the forward's outputs and then its constants
    device: str | None = None


class NoBackward(Exception):
    """MLX has no derivative for this operation."""


class Primitive:
    """A layer's constants go to its constructor, and its parameters count as its last inputs."""

    def __init__(self, named: Named) -> None:
        self.named = named
        self.provenance = {"mlx": mx.__version__, "device": choose_device(named.device)}
        with redirect_stdout(sys.stderr):
            self.name, function = find_function(named.name)
            self._backward = find_function(named.backward)[1] if named.backward else None
            inverse = named.inverse or ("dequantize" if function is mx.quantize else None)
            self._inverse = find_function(inverse)[1] if inverse else None
        self.positional, self.keywords = parse_constants(named.constants)
        self.sizes = [each for each in (*self.positional, *self.keywords.values()) if type(each) is int]
        self.is_layer_class = isinstance(function, type)
        if self.is_layer_class:
            with self._failures():
                function = function(*self.positional, **self.keywords)
            self.positional, self.keywords = [], {}
        self._function, self._leaves_mlx, self._wide = function, False, mx.float64
        trainable = tree_flatten(function.trainable_parameters()) if isinstance(function, nn.Module) else []
        self.parameters = {name: tuple(array.shape) for name, array in trainable}

    @property
    def array_names(self) -> list[str]:
        """Return the arguments that are left for arrays once the constants are placed."""
        required = [name for name in required_parameters(self._function) if name not in self.keywords]
        if marked := [at for at, each in enumerate(self.positional) if each is ARRAY]:
            return [required[at] if at < len(required) else "x" for at in marked]
        return required[: max(1, len(required) - len(self.positional))] or ["x"]

    @property
    def has_inverse(self) -> bool:
        return self._inverse is not None

    def spelled(self, count: int) -> str:
        """Write out the call with `count` inputs, for a report."""
        arrays = [f"input.{number}" for number in range(count)]
        if self.is_layer_class:
            own = count - len(self.parameters)
            parameters = (f"{name}={array}" for name, array in zip(self.parameters, arrays[own:], strict=True))
            return f"{self.name}({', '.join(self.named.constants)})({', '.join([*arrays[:own], *parameters])})"
        keywords = (f"{key}={value}" for key, value in self.keywords.items())
        return f"{self.name}({', '.join([*map(str, self._placed(arrays)), *keywords])})"

    def forward(self, inputs: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Return the outputs, and the inputs as the forward left them."""
        with self._failures():
            arrays = [_array(tensor) for tensor in inputs]
            outputs = [_tensor(f"output.{at}", array) for at, array in enumerate(self._call(arrays))]
            return outputs, _again(inputs, arrays)

    def backward(self, inputs: list[Tensor], incoming: Tensor) -> tuple[dict[int, Tensor], list[Tensor]]:
        """Return each float input's gradient, then the inputs and the incoming gradient as they are afterwards."""
        with self._failures():
            *arrays, arriving = given = [_array(tensor) for tensor in (*inputs, incoming)]
            with _watching(self._gradients) as handed:
                gradients = self._gradients(arrays, arriving)
            found = {at: _tensor(f"gradient.{at}", array) for at, array in gradients.items()}
            after = _again([*inputs, incoming], given)
            for before, array in handed:
                was, now = _tensor("", before), _tensor("", array)
                for at, tensor in enumerate(inputs):
                    if _same(was, tensor) and not _same(now, tensor):
                        after[at] = _tensor(tensor.name, array)
            return found, after

    def restore(self, outputs: list[Tensor]) -> Tensor:
        """Return what the inverse makes of the forward's outputs."""
        assert self._inverse is not None
        with self._failures():
            arrays: list[Any] = [_array(tensor) for tensor in outputs]
            if self._inverse is mx.dequantize:
                arrays += [None] * (3 - len(arrays))
            constants = [each for each in self.positional if each is not ARRAY]
            return _tensor("restored", _arrays(self._inverse(*arrays, *constants, **self.keywords))[0])

    @contextmanager
    def widened(self, arguments: list[Array]) -> Iterator[DType]:
        """Yield the dtype of the two methods below: float64, or float32 for an operation that refuses it."""
        with uncompiled():
            try:
                self._wide, device = mx.float64, mx.cpu
                with mx.stream(device):
                    self.wide_forward(arguments)
            except CacheOracleError:
                self._wide, device = mx.float32, mx.default_device()
            with mx.stream(device):
                yield FLOAT64 if self._wide == mx.float64 else FLOAT32

    def wide_forward(self, arguments: list[Array]) -> Array:
        return self._widely(lambda arrays: self._call(arrays)[0], arguments)

    def wide_backward(self, arguments: list[Array], incoming: Array, number: int) -> Array:
        return self._widely(lambda arrays: self._gradients(arrays[:-1], arrays[-1])[number], [*arguments, incoming])

    def _widely(self, run: Callable[[list[Any]], Any], arguments: list[Array]) -> Array:
        with self._failures():
            arrays = [mx.array(each, self._wide if each.dtype.kind == "f" else mx.int32) for each in arguments]
            result = run(arrays).astype(self._wide)
            mx.eval(result)
            return np.array(result, np.float64)

    def _placed(self, arrays: Sequence[Any]) -> list[Any]:
        rest = iter(arrays)
        if any(each is ARRAY for each in self.positional):
            return [next(rest, None) if each is ARRAY else each for each in self.positional] + list(rest)
        return [*arrays, *self.positional]

    def _call(self, arrays: list[Any]) -> list[Any]:
        own = len(arrays) - len(self.parameters)
        if self.parameters:
            self._function.update(tree_unflatten(list(zip(self.parameters, arrays[own:], strict=True))))  # type: ignore[attr-defined]
        result = self._function(*self._placed(arrays[:own]), **self.keywords)
        self._leaves_mlx = isinstance(result, np.ndarray)
        return _arrays(result)

    def _gradients(self, arrays: list[Any], incoming: Any) -> dict[int, Any]:
        floats = [at for at, array in enumerate(arrays) if mx.issubdtype(array.dtype, mx.floating)]
        if self._backward:
            gradients = _arrays(self._backward(incoming, *self._placed(arrays), **self.keywords))
            if [each.shape for each in gradients] != [arrays[at].shape for at in floats]:
                raise ValueError("the backward must return one gradient for each float input, in that input's shape")
            return dict(zip(floats, gradients, strict=True))

        if self._leaves_mlx:
            raise NoBackward("it computes in NumPy, so name its backward with --backward")

        def forward(*primals: Any) -> Any:
            given = dict(zip(floats, primals, strict=True))
            return self._call([given.get(at, array) for at, array in enumerate(arrays)])[0]

        try:
            gradients = mx.vjp(forward, [arrays[at] for at in floats], [incoming])[1]
        except (ValueError, RuntimeError) as error:
            if "vjp" in str(error).lower().partition("]")[0] and "implemented" in str(error).lower():
                raise NoBackward("MLX has no backward for it") from None
            raise
        return dict(zip(floats, gradients, strict=True))

    @contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            with redirect_stdout(sys.stderr):
                yield
        except (CacheOracleError, NoBackward):
            raise
        except (Exception, SystemExit) as error:
            reason = " ".join(str(error).split())[:400].rstrip(".")
            raise CacheOracleError(
                f"{self.name} raised {type(error).__name__}: {reason}. "
                "Give its constants with --arg, and the shape of each array with --input."
            ) from error


def _array(tensor: Tensor) -> Any:
    return from_bits(tensor.bits(), tensor.dtype)


def _tensor(name: str, array: Any) -> Tensor:
    return Tensor.of(name, *to_bits(array))


def _arrays(result: Any) -> list[Any]:
    items = [each for _, each in tree_flatten(result) if each is not None]
    items = [mx.array(each, getattr(mx, each.dtype.name)) if isinstance(each, np.ndarray) else each for each in items]
    if not items or not all(isinstance(each, mx.array) for each in items):
        raise TypeError(f"it returned {type(result).__name__}, not an array")
    return items


def _again(tensors: list[Tensor], arrays: list[Any]) -> list[Tensor]:
    return [_tensor(tensor.name, array) for tensor, array in zip(tensors, arrays, strict=True)]


def _same(a: Tensor, b: Tensor) -> bool:
    return a.dtype == b.dtype and np.array_equal(a.bits(), b.bits())


@contextmanager
def _watching(caller: Callable[..., Any]) -> Iterator[list[tuple[Any, Any]]]:
    """Collect each array that `caller` has MLX hand to a Python backward, as it was then and as it is later.

    MLX gives a custom backward new handles on its inputs, so `x *= 2` in it shows in no array that the caller holds.
    """
    handed: list[tuple[Any, Any]] = []

    def profile(frame: FrameType, event: str, argument: Any) -> None:
        if (
            event == "call"
            and frame.f_back
            and frame.f_back.f_code is caller.__code__
            and frame.f_globals is not globals()
        ):
            arrays = [each for _, each in tree_flatten(list(frame.f_locals.values())) if isinstance(each, mx.array)]
            handed.extend((copy.copy(array), array) for array in arrays)

    previous = sys.getprofile()
    sys.setprofile(profile)
    try:
        yield handed
    finally:
        sys.setprofile(previous)
