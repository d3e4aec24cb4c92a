"""The `Adapter` that lets an MLX model be edited."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, redirect_stdout
from functools import partial
from io import StringIO
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchLinear

from cacheoracle.reference.calls import Call, around_function, around_modules, is_float, patched
from cacheoracle.reference.editing.adapter import Adapter, Change, Interceptor
from cacheoracle.reference.editing.configs import changed_config, with_attributes
from cacheoracle.reference.editing.operations import (
    Attention,
    Norm,
    Rope,
    Selection,
    Weight,
    causal_mask,
    split_mask,
    window_of,
)
from cacheoracle.reference.mlx.arrays import MxArray, mlx_dtype
from cacheoracle.reference.mlx.compiling import uncompiled
from cacheoracle.reference.mlx.routes import routes
from cacheoracle.reference.session import Reference
from cacheoracle.tensors.dtypes import Array, DType

_LINEARS = nn.Linear, nn.QuantizedLinear, SwitchLinear, QuantizedSwitchLinear
_EMBEDDINGS = nn.Embedding, nn.QuantizedEmbedding


class MlxAdapter(Adapter):
    def __init__(self, reference: Reference) -> None:
        super().__init__(reference)
        self.slow_products = mx.default_device() == mx.cpu
        wanted = getattr(reference.model, "cast_predicate", lambda name: True)
        # The stored float parameters of each module, and whether the model lets each be narrowed.
        self._stored = {
            id(module): {
                key: (array, wanted(f"{path}.{key}".removeprefix(".")))
                for key, array in module.items()
                if isinstance(array, mx.array) and is_float(array) and not key.startswith("_")
            }
            for path, module in reference.model.named_modules()
        }

    def to_numpy(self, array: MxArray) -> Array:
        if array.dtype in (mx.bfloat16, mx.float16):
            array = array.astype(mx.float32)
        mx.eval(array)
        return np.asarray(memoryview(array)) if array.size else np.empty(array.shape, np.float32)

    def from_numpy(self, numbers: Array, like: MxArray) -> MxArray:
        return mx.array(np.ascontiguousarray(numbers, np.float32)).astype(like.dtype)

    def keep(self, array: MxArray) -> MxArray:
        return array[...]

    def linear_weight(self, module: Any) -> Weight | None:
        return self._weight(module) if type(module) in _LINEARS and module.get("global_scale") is None else None

    def embedding_weight(self, module: Any) -> Weight | None:
        return self._weight(module) if type(module) in _EMBEDDINGS else None

    @contextmanager
    def intercepting(self, interceptor: Interceptor, modules: Iterable[Any]) -> Iterator[None]:
        def as_linear(original: Any) -> Callable[..., Any]:
            return lambda table, x: interceptor.on_tied_head(Call(table, partial(original, table), (x,), {}))

        def look_up(table: Any, ids: MxArray) -> MxArray:
            """Only the rows that are needed are cast, and not the whole table."""
            stored = self._stored.get(id(table), {}).get("weight")
            return self._cast(stored[0][ids], *self._dtypes) if stored else table["weight"][ids]

        def handle(kind: Any, name: str, build: Any, call: Call) -> MxArray:
            convert = partial(self.from_numpy, like=call.arrays[0])
            return interceptor.on_function(kind, name, lambda: build(*call.arguments, **call.options), call, convert)

        functions = {
            "scaled_dot_product_attention": (Attention, "attention", self._attention),
            "rope": (Rope, "rope", self._rope),
            "rms_norm": (Norm, "norm", self._rms_norm),
        }
        with ExitStack() as stack:
            stack.enter_context(uncompiled())
            stack.enter_context(patched(nn.Embedding, "__call__", look_up))
            for kind in _EMBEDDINGS:
                stack.enter_context(patched(kind, "as_linear", as_linear(kind.as_linear)))
            stack.enter_context(around_modules(modules, interceptor.on_module))
            for name, handling in functions.items():
                stack.enter_context(around_function(mx.fast, name, partial(handle, *handling)))
            stack.enter_context(around_function(mx, "argpartition", partial(self._select, interceptor)))
            stack.enter_context(around_function(mx, "argmax", partial(self._select_largest, interceptor)))
            yield

    @contextmanager
    def casting(self, modules: Iterable[Any], dtype: DType, rounding: DType | None) -> Iterator[None]:
        self._dtypes = dtype, rounding
        stored = [(module, self._stored.get(id(module), {})) for module in modules]
        for module, arrays in stored:
            for key, (array, narrowed) in arrays.items():
                if narrowed or dtype.size > array.dtype.size:
                    module[key] = self._cast(array, dtype, rounding if narrowed else None)
        try:
            yield
        finally:
            for module, arrays in stored:
                for key, (array, _) in arrays.items():
                    module[key] = array

    def any_dtype(self) -> AbstractContextManager[Any]:
        def in_float32(call: Call) -> MxArray:
            x, weight, *rest = call.arguments
            if not self.slow_products:
                return call()
            return call.function(x.astype(mx.float32), weight.astype(mx.float32), *rest, **call.options).astype(x.dtype)

        return around_function(mx, "gather_mm", in_float32)

    def with_config(self, changes: Mapping[str, Any]) -> Change | None:
        model = self.reference.model

        def build(config: dict[str, Any]) -> dict[str, Any]:
            with redirect_stdout(StringIO()):
                return dict(type(model)(type(model.args).from_dict(config)).named_modules())

        try:
            config = dict(self.reference.runtime.config)
            plain, other = build(copy.deepcopy(config)), build(changed_config(config, changes))
        except Exception:  # the model has no such arguments, or refuses these
            return None
        settings = [
            (module, key, value)
            for path, module in model.named_modules()
            if path in plain and path in other
            for key, value in _differences(plain[path], other[path])
        ]
        return partial(with_attributes, settings) if settings else None

    def routes(self) -> dict[str, Change]:
        return routes()

    @staticmethod
    def _cast(array: MxArray, dtype: DType, rounding: DType | None) -> MxArray:
        return (array.astype(mlx_dtype(rounding)) if rounding else array).astype(mlx_dtype(dtype))

    def _weight(self, module: Any) -> Weight:
        codes, scales, biases = module["weight"], module.get("scales"), module.get("biases")
        if scales is None:
            return Weight(codes.shape, lambda start, stop: self.to_numpy(codes[start:stop]))

        def read(start: int, stop: int) -> Array:
            parts = [each[start:stop] for each in (scales, biases) if each is not None]
            parts = [each.astype(mx.float32) if is_float(each) else each for each in parts]
            packing = {"group_size": module.group_size, "bits": module.bits, "mode": module.mode}
            return self.to_numpy(mx.dequantize(codes[start:stop], *parts, **packing))

        return Weight((*codes.shape[:-1], scales.shape[-1] * module.group_size), read, module.bits)

    def _attention(
        self, q: MxArray, k: MxArray, v: MxArray, *, scale: float, mask: Any = None, sinks: Any = None, **_: Any
    ) -> Attention:
        rows, keys, bias = q.shape[-2], k.shape[-2], None
        if mask is None or isinstance(mask, str):
            visible = causal_mask(rows, keys, ahead=keys if mask is None else 0)
        else:
            visible, bias = split_mask(self.to_numpy(mask))
        if q.ndim != 4:
            raise ValueError("attention takes [batch, head, position, dim]")
        arrays = self.all_to_numpy((q, k, v))
        sinks = None if sinks is None else self.to_numpy(sinks)
        return Attention(*arrays, float(scale), visible, bias, sinks=sinks, window=window_of(visible))  # type: ignore[call-arg,arg-type,misc]

    def _rope(
        self, a: MxArray, dims: int, *, traditional: bool, base: Any, scale: float, offset: Any, freqs: Any = None
    ) -> Rope:
        divisors = float(base) ** (np.arange(0, dims, 2) / dims) if freqs is None else self.to_numpy(freqs)
        first = self.to_numpy(offset).item() if isinstance(offset, mx.array) else offset
        return Rope(self.to_numpy(a), scale / divisors, first + np.arange(a.shape[-2]), bool(traditional))

    def _rms_norm(self, x: MxArray, weight: MxArray | None, eps: float) -> Norm:
        return Norm(self.to_numpy(x), eps, None if weight is None else self.to_numpy(weight))

    def _select(self, interceptor: Interceptor, call: Call) -> MxArray:
        given = dict(zip(("a", "kth", "axis"), call.arguments, strict=False)) | dict(call.options)
        axis, kth = given.get("axis", -1), given["kth"]
        scores = mx.moveaxis(given["a"], axis, -1)
        count = scores.shape[-1]
        return interceptor.on_function(
            Selection,
            "select",
            lambda: Selection(self.to_numpy(scores).reshape(-1, count), kth + count if kth < 0 else kth + 1),
            call,
            lambda order: mx.moveaxis(mx.array(order.astype(np.uint32).reshape(scores.shape)), -1, axis),
        )

    def _select_largest(self, interceptor: Interceptor, call: Call) -> MxArray:
        """Some routers choose their experts one at a time."""
        scores = call.arrays[0]
        if call.options.get("axis") != -1 or not is_float(scores):
            return call()
        count, shape = scores.shape[-1], (*scores.shape[:-1], *((1,) if call.options.get("keepdims") else ()))
        return interceptor.on_function(
            Selection,
            "select",
            lambda: Selection(self.to_numpy(scores).reshape(-1, count), count - 1),
            call,
            lambda order: mx.array(order[:, -1].astype(np.uint32).reshape(shape)),
        )


def _differences(plain: Any, other: Any) -> Iterator[tuple[str, Any]]:
    """Yield the attributes that `other` sets otherwise. Weights are left out, and so are modules that hold any."""
    for key, value in {**vars(other), **other}.items() if type(plain) is type(other) else ():
        old = getattr(plain, key, None)
        if isinstance(value, nn.Module):
            differs = type(value) is not type(old) and not value.parameters()
        elif isinstance(value, mx.array):
            differs = key.startswith("_") and not (isinstance(old, mx.array) and mx.array_equal(value, old))
        elif _holds_arrays(value) or _holds_arrays(old):
            differs = False
        else:
            differs = bool(value != old) and not isinstance(value, partial)
        if differs:
            yield key, value


def _holds_arrays(value: Any) -> bool:
    if isinstance(value, mx.array | nn.Module):
        return True
    members = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return any(map(_holds_arrays, members))


ADAPTER = MlxAdapter
