"""Other correct ways to compute a model on PyTorch's kernels. Each changes the last bits, and nothing more."""

from functools import partial
from typing import Any

import torch

from cacheoracle.reference.backend import is_array
from cacheoracle.reference.calls import Call, around_modules, is_float
from cacheoracle.reference.editing.adapter import Change
from cacheoracle.reference.editing.configs import with_attributes
from cacheoracle.reference.torch.hooks import around_attention, around_rope

_ATTENTION = {
    "eager": "computes attention in separate steps, as --attention eager does",
    "sdpa": "computes attention in one kernel, as --attention sdpa does",
}


def routes(model: Any) -> dict[str, Change]:
    modules, config = list(model.modules()), model.config.get_text_config(decoder=True)
    norms = [module for module in modules if type(module).__name__.endswith("RMSNorm")]
    activations = [module for module in modules if type(module).__module__ == "transformers.activations"]
    found: dict[str, Change] = {
        text: partial(with_attributes, [(config, "_attn_implementation", name)])
        for name, text in _ATTENTION.items()
        if name != config._attn_implementation and (name == "eager" or model._supports_sdpa)
    }
    found |= {
        "applies a norm's gain in float32, before the cast": partial(around_modules, norms, _in_float32),
        "computes RoPE in float32, from rounded cosines and sines": partial(around_rope, modules, _in_float32),
        "computes attention in float32": partial(around_attention, modules, _in_float32),
        "computes the activation in float32": partial(around_modules, activations, _in_float32),
    }
    if any(hasattr(module, "is_concatenated") for module in modules):
        found["adds the experts' outputs one at a time"] = partial(
            with_attributes, [(config, "_experts_implementation", "eager")]
        )
    return found


def _in_float32(call: Call) -> Any:
    def cast(value: Any, dtype: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(cast(each, dtype) for each in value)
        return value.to(dtype) if is_array(value) and is_float(value) else value

    options = {key: cast(value, torch.float32) for key, value in call.options.items()}
    return cast(call.function(*cast(call.arguments, torch.float32), **options), call.arrays[0].dtype)
