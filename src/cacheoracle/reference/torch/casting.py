"""Give some modules of a model the tensors that they would have, had the model been loaded in another dtype."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from cacheoracle.reference.torch.arrays import TorchTensor
from cacheoracle.reference.torch.modules import layers_of
from cacheoracle.reference.torch.rebuilding import computed_buffers, without_weights
from cacheoracle.tensors.dtypes import FLOAT32, DType

_SMALL_MODEL = 200_000_000  # parameters; up to this size, the float32 copies are kept between runs


class Casts:
    def __init__(self, model: Any, config: Mapping[str, Any], folder: Path | None) -> None:
        self._model, self._config = model, config
        self._own: dict[int, list[TorchTensor]] = {}  # by the id of the module
        self._names: dict[int, str] = {}
        self._stored: dict[int, TorchTensor] = {}
        self._computed = {id(each) for module in model.modules() for each in computed_buffers(module).values()}
        for path, module in model.named_modules():
            for key, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
                if tensor.is_floating_point() and tensor.element_size() > 1:
                    self._own.setdefault(id(module), []).append(tensor)
                    self._names.setdefault(id(tensor), f"{path}.{key}".removeprefix("."))
                    self._stored[id(tensor)] = tensor.data
        if folder and model.dtype != torch.float32:
            self._restore_float32(folder)
        is_small = sum(each.numel() for each in self._stored.values()) <= _SMALL_MODEL
        in_layers = {id(each) for layer in layers_of(model) for each in layer.parameters()}
        self._stays_wide = set(self._stored) - (set() if is_small else in_layers)  # every run needs those outside
        self._widened: dict[int, TorchTensor] = {}
        self._as_loaded = cache(self._load)

    @contextmanager
    def applied(self, modules: Iterable[Any], dtype: DType, rounding: DType | None) -> Iterator[None]:
        tensors = {id(tensor): tensor for module in modules for tensor in self._own.get(id(module), ())}
        before = [(tensor, tensor.data) for tensor in tensors.values()]
        try:
            for tensor in tensors.values():
                tensor.data = self._cast(tensor, dtype, rounding)
            yield
        finally:
            for tensor, data in before:
                tensor.data = data

    def readable(self, tensor: TorchTensor) -> TorchTensor:
        """Return the stored values, whatever the tensor is cast to at present."""
        if id(tensor) in self._stays_wide and id(tensor) not in self._widened:
            self._widened[id(tensor)] = self._stored[id(tensor)].float()
        return self._widened.get(id(tensor), self._stored[id(tensor)])

    def _restore_float32(self, folder: Path) -> None:
        """A narrow checkpoint may hold a few weights in float32, which loading has rounded. Loading renames some."""
        by_ending: dict[tuple[str, ...], list[int]] = {}
        for key, name in self._names.items():
            by_ending.setdefault(_ending(name), []).append(key)
        for path in folder.glob("*.safetensors"):
            with safe_open(path, "pt") as file:
                for name in (name for name in file.keys() if file.get_slice(name).get_dtype() == "F32"):  # noqa: SIM118
                    wide = file.get_tensor(name)
                    for key in by_ending.get(_ending(name), ()):
                        if torch.equal(wide.to(loaded := self._stored[key]), loaded):
                            self._stored[key] = wide.to(loaded.device)

    def _cast(self, tensor: TorchTensor, dtype: DType, rounding: DType | None) -> TorchTensor:
        stored, name = self._stored[id(tensor)], self._names[id(tensor)]
        if id(tensor) in self._computed:  # such as Gemma's embedding scale, which loading rounds
            buffer: TorchTensor = self._as_loaded(dtype)[1].get(name, stored)
            return stored if buffer.dtype == stored.dtype else buffer.to(stored.device)
        if rounding and name not in self._as_loaded(rounding)[0] and stored.dtype != getattr(torch, rounding.name):
            stored = stored.to(getattr(torch, rounding.name))
        elif dtype == FLOAT32:
            return self.readable(tensor).float()
        return stored.float() if name in self._as_loaded(dtype)[0] else stored.to(getattr(torch, dtype.name))

    def _load(self, dtype: DType) -> tuple[set[str], dict[str, TorchTensor]]:
        """Return the names of the weights that transformers keeps in float32, and the buffers, at this dtype."""
        wanted = getattr(torch, dtype.name)
        twin = without_weights(self._model, self._config, wanted)
        tensors = dict((*twin.named_parameters(), *twin.named_buffers()))
        patterns = [pattern.replace("*", ".*") for pattern in ("lora_", *self._model._get_dtype_plan(wanted))]
        wide = {name for name, tensor in tensors.items() if tensor.dtype == torch.float32}
        wide |= {name for name in self._names.values() if any(re.search(pattern, name) for pattern in patterns)}
        return wide, {name: tensor for name, tensor in tensors.items() if not tensor.is_meta}


def _ending(name: str) -> tuple[str, ...]:
    """Return the numbers in a weight's name, such as its layer's, and its last two parts."""
    parts = name.split(".")
    return *filter(str.isdigit, parts), *parts[-2:]
