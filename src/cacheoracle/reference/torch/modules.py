"""Read facts from a loaded PyTorch model's modules, so that no architecture needs code of its own."""

from collections.abc import Sequence
from typing import Any

import torch

from cacheoracle.reference.torch.arrays import TorchTensor


def decoder_of(model: Any) -> Any:
    """Return the part of a language model that ends with the final norm. Any other model is returned as it is."""
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    decoder = model.get_decoder() if hasattr(model, "get_decoder") else model
    return getattr(model, "base_model", model) if decoder is model else decoder


def layers_of(model: Any) -> list[Any]:
    """Return the decoder layers: the outermost list of modules, and the longest one if there are several."""
    lists = [each for each in decoder_of(model).named_modules() if isinstance(each[1], torch.nn.ModuleList)]
    return list(min(lists, key=lambda each: (each[0].count("."), -len(each[1])))[1]) if lists else []


def parameters_of(model: Any) -> dict[str, TorchTensor]:
    return dict(model.named_parameters())


def cast(model: Any, dtype: str) -> None:
    """Cast the parameters alone. `model.to(dtype)` would also round the rotary frequencies, which are buffers."""
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(getattr(torch, dtype))


def rope_settings(model: Any, layers: Sequence[Any]) -> list[dict[str, Any]]:
    """Return the frequencies of the decoder's rotary module, for each group of layers that shares them."""
    decoder = decoder_of(model)
    rotary = getattr(decoder, "rotary_emb", None)
    types = getattr(getattr(decoder, "config", None), "layer_types", None) or [None] * len(layers)
    groups: dict[str, dict[str, Any]] = {}
    for number, (layer, kind) in enumerate(zip(layers, types, strict=False)):
        prefix = f"{kind}_" if hasattr(rotary, f"{kind}_inv_freq") else ""
        frequencies = getattr(rotary, f"{prefix}inv_freq", None)
        if frequencies is None or not all(getattr(each, "use_rope", True) for each in layer.modules()):
            continue
        facts = {"layers": [], "kind": type(rotary).__name__, "dims": 2 * len(frequencies)}
        facts |= {"amplitude": getattr(rotary, f"{prefix}attention_scaling", 1.0), "frequencies": frequencies.tolist()}
        groups.setdefault(prefix, facts)["layers"].append(number)
    return list(groups.values())
