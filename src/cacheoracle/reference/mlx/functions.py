"""Read the calls of RoPE, attention, norms and top-k in an MLX model as operations that can be edited."""

from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from cacheoracle.reference.calls import Call, Listener, is_float
from cacheoracle.reference.editing.adapter import Adapter, Interceptor
from cacheoracle.reference.editing.operations import (
    Attention,
    Norm,
    Rope,
    Selection,
    causal_mask,
    split_mask,
    window_of,
)
from cacheoracle.reference.mlx.arrays import MxArray


class MlxOperations(Listener):
    def __init__(self, interceptor: Interceptor, adapter: Adapter) -> None:
        self._interceptor, self._adapter, self._numbers = interceptor, adapter, adapter.to_numpy

    def on_module(self, call: Call) -> Any:
        return self._interceptor.on_module(call)

    def on_function(self, name: str, call: Call) -> Any:
        return self._interceptor.on_function(name, replace(call, function=lambda *_, **__: self._edited(name, call)))

    def _edited(self, name: str, call: Call) -> MxArray:
        if name == "tied_head":
            table, x = call.arguments
            return self._interceptor.on_tied_head(Call(table, partial(call.function, table), (x,), {}))
        if name in ("select", "argmax"):
            return self._select(call) if name == "select" else self._select_largest(call)
        kinds: dict[str, Any] = {
            "sdpa": (Attention, "attention", self._attention),
            "rope": (Rope, "rope", self._rope),
            "rms_norm": (Norm, "norm", self._rms_norm),
        }
        if name not in kinds:
            return call()
        kind, label, build = kinds[name]
        convert = partial(self._adapter.from_numpy, like=call.arrays[0])
        return self._interceptor.on_operation(
            kind, label, partial(build, *call.arguments, **call.options), call, convert
        )

    def _attention(
        self, q: MxArray, k: MxArray, v: MxArray, *, scale: float, mask: Any = None, sinks: Any = None, **_: Any
    ) -> Attention:
        rows, keys, bias = q.shape[-2], k.shape[-2], None
        if mask is None or isinstance(mask, str):
            visible = causal_mask(rows, keys, ahead=keys if mask is None else 0)
        else:
            visible, bias = split_mask(self._numbers(mask))
        if q.ndim != 4:
            raise ValueError("attention takes [batch, head, position, dim]")
        arrays = self._adapter.all_to_numpy((q, k, v))
        sinks = None if sinks is None else self._numbers(sinks)
        return Attention(*arrays, float(scale), visible, bias, sinks=sinks, window=window_of(visible))  # type: ignore[call-arg,arg-type,misc]

    def _rope(
        self, a: MxArray, dims: int, *, traditional: bool, base: Any, scale: float, offset: Any, freqs: Any = None
    ) -> Rope:
        divisors = float(base) ** (np.arange(0, dims, 2) / dims) if freqs is None else self._numbers(freqs)
        first = self._numbers(offset).item() if isinstance(offset, mx.array) else offset
        return Rope(self._numbers(a), scale / divisors, first + np.arange(a.shape[-2]), bool(traditional))

    def _rms_norm(self, x: MxArray, weight: MxArray | None, eps: float) -> Norm:
        return Norm(self._numbers(x), eps, None if weight is None else self._numbers(weight))

    def _select(self, call: Call) -> MxArray:
        given = dict(zip(("a", "kth", "axis"), call.arguments, strict=False)) | dict(call.options)
        axis, kth = given.get("axis", -1), given["kth"]
        scores = mx.moveaxis(given["a"], axis, -1)
        count = scores.shape[-1]
        return self._interceptor.on_operation(
            Selection,
            "select",
            lambda: Selection(self._numbers(scores).reshape(-1, count), kth + count if kth < 0 else kth + 1),
            call,
            lambda order: mx.moveaxis(mx.array(order.astype(np.uint32).reshape(scores.shape)), -1, axis),
        )

    def _select_largest(self, call: Call) -> MxArray:
        """Some routers choose their experts one at a time."""
        scores = call.arrays[0]
        if call.options.get("axis") != -1 or not is_float(scores):
            return call()
        count, shape = scores.shape[-1], (*scores.shape[:-1], *((1,) if call.options.get("keepdims") else ()))
        return self._interceptor.on_operation(
            Selection,
            "select",
            lambda: Selection(self._numbers(scores).reshape(-1, count), count - 1),
            call,
            lambda order: mx.array(order[:, -1].astype(np.uint32).reshape(shape)),
        )
