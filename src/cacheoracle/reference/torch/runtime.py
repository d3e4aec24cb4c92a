"""Run any causal language model that transformers loads."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers

from cacheoracle.errors import CacheOracleError
from cacheoracle.pin.hub import has_tokenizer, read_config
from cacheoracle.pin.settings import Settings
from cacheoracle.reference.entries import arrays_in, copy_entry, leaves, map_leaves
from cacheoracle.reference.prompts import encode
from cacheoracle.reference.runtimes.base import Runtime
from cacheoracle.reference.saving import load_cache
from cacheoracle.reference.torch.arrays import TorchTensor
from cacheoracle.reference.torch.backend import BACKEND
from cacheoracle.reference.torch.caches import entries_of, logical_state, writable_layer
from cacheoracle.reference.torch.loading import load_model, quiet, stored_dtype
from cacheoracle.reference.torch.modules import decoder_of, layers_of

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")


class Transformers(Runtime):
    name = "transformers"

    def __init__(self, folder: Path | None, settings: Settings) -> None:
        if folder is None:
            raise CacheOracleError("The runtime transformers has no built-in model. Name one with --model.")
        self.folder, self.settings, self.config = folder, settings, read_config(folder)
        with quiet():
            self.model, self.notes = load_model(folder, settings)
        self._text_config = self.model.config.get_text_config(decoder=True)
        self.facts = {"attention": self._text_config._attn_implementation}
        if settings.dtype not in (None, stored := stored_dtype(folder)):
            self.facts["stored_dtype"] = stored
        # Mamba 1's scan over several tokens starts from zero, whatever the cache holds. Its single steps are right.
        self._scan_forgets_state = hasattr(inspect.getmodule(type(self.model)), "mamba_selective_scan")
        arguments = inspect.signature(self.model.forward).parameters
        self._cache_argument = next((name for name in _CACHE_ARGUMENTS if name in arguments), "")
        uses_dynamic_cache = getattr(self.model, "_supports_default_dynamic_cache", lambda: True)()
        if not self._cache_argument or not uses_dynamic_cache or self._text_config.model_type == "recurrent_gemma":
            raise CacheOracleError(
                f"transformers keeps the state of a {type(self.model).__name__} outside a DynamicCache, "
                "where it cannot be read. Use --runtime mlx-lm, or record the model with cacheoracle.Recorder."
            )

    @cached_property
    def tokenizer(self) -> Any:
        if not has_tokenizer(self.folder):
            raise CacheOracleError(f"{self.folder} has no tokenizer, so it cannot take text. Pass --tokens.")
        with quiet():
            trust = self.settings.trust_remote_code
            return transformers.AutoTokenizer.from_pretrained(self.folder, trust_remote_code=trust)

    @property
    def layers(self) -> Sequence[Any]:
        return layers_of(self.model)

    def tokenize(self, text: str, further: bool = False) -> list[int]:
        return encode(self.tokenizer, text, self.settings, further)

    def make_cache(self) -> list[Any]:
        return entries_of(transformers.DynamicCache(config=self._text_config), self._text_config.to_dict())

    def forward(self, ids: TorchTensor, cache: list[Any]) -> tuple[TorchTensor, TorchTensor | None]:
        if not (self._scan_forgets_state and ids.shape[1] > 1 and _has_recurrent_state(cache)):
            return self._forward(ids, cache)
        logits, hidden = zip(*(self._forward(token, cache) for token in ids.split(1, dim=1)), strict=True)
        return torch.cat(logits, dim=1), None if hidden[0] is None else torch.cat(hidden, dim=1)

    def _forward(self, ids: TorchTensor, cache: list[Any]) -> tuple[TorchTensor, TorchTensor | None]:
        whole = transformers.DynamicCache(config=self._text_config)
        whole.layers = [writable_layer(entry) for entry in cache]
        hidden: list[TorchTensor] = []
        # It is cloned, because a model may scale it in place for its head.
        hook = decoder_of(self.model).register_forward_hook(lambda *call: hidden.append(call[-1][0].clone()))
        with hook, inference(self.settings):
            ids = ids.to(self.model.device, torch.int64)
            output = self.model(input_ids=ids, use_cache=True, **{self._cache_argument: whole})
        if strays := [name for name, value in vars(whole).items() if name != "layers" and list(arrays_in(value))]:
            raise CacheOracleError(
                f"The model keeps {strays[0]} on its cache, outside the layers, where the next forward would miss it. "
                "Record the model with cacheoracle.Recorder."
            )
        return output.logits, hidden[-1] if hidden else None

    def trim(self, cache: list[Any], count: int) -> bool:
        """Crop as transformers does. Recurrent state and a full window are replayed, as with mlx-lm."""
        layers = [layer for _, layer in leaves(cache)]
        if not all(map(_can_crop, layers)):
            return False
        for layer in layers:
            layer.crop(-count)
        return True

    def load(self, path: Path, fresh: list[Any]) -> list[Any]:
        loaded = load_cache(path, fresh, BACKEND)
        return map_leaves(loaded, lambda _, entry: copy_entry(entry, lambda array: array.to(self.model.device)))


@contextmanager
def inference(settings: Settings) -> Iterator[None]:
    with torch.no_grad(), _float32_precision(bool(settings.tf32)), quiet():
        yield


def _has_recurrent_state(cache: list[Any]) -> bool:
    return any(
        state.group == "recurrent" and state.parts for state in (logical_state(entry) for _, entry in leaves(cache))
    )


def _can_crop(layer: Any) -> bool:
    if type(layer).__name__ == "DynamicSlidingWindowLayer":
        return bool(layer.get_seq_length() < layer.sliding_window)
    return type(layer).__name__ in ("DynamicLayer", "DummyLayer")


@contextmanager
def _float32_precision(tf32: bool) -> Iterator[None]:
    """Set every switch that lets CUDA round float32 operands. By default PyTorch allows it in convolutions."""
    switches = [torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn]
    cpu_switches = [torch.backends.mkldnn.matmul, torch.backends.mkldnn.conv]
    before = [(switch, switch.fp32_precision) for switch in switches + cpu_switches]
    try:
        for switch, _ in before:
            switch.fp32_precision = "tf32" if tf32 and switch in switches else "ieee"
        yield
    finally:
        for switch, precision in before:
            switch.fp32_precision = precision
