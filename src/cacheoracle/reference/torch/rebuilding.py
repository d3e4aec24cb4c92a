"""Build a model again without its weights, to see what another config or dtype makes of its settings."""

import copy
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
import transformers

from cacheoracle.reference.editing.adapter import Change
from cacheoracle.reference.editing.configs import Setting, with_attributes
from cacheoracle.reference.torch.arrays import TorchTensor
from cacheoracle.reference.torch.loading import drop_unusable_padding, quiet

_PLAIN = bool, int, float, str, list, tuple, dict, type(None)


def computed_buffers(module: Any) -> dict[str, TorchTensor]:
    """Return the module's own buffers that no checkpoint holds, such as rotary frequencies."""
    buffers = module.named_buffers(recurse=False, remove_duplicate=False)
    return {key: buffer for key, buffer in buffers if key in module._non_persistent_buffers_set}


def without_weights(model: Any, config: Mapping[str, Any], dtype: Any) -> Any:
    """Return a model of the same class from this config. Only its computed buffers take memory."""
    kind = type(model.config)
    if config.get("model_type") != kind.model_type:  # the language model was loaded out of a multimodal one
        config = config.get("text_config", config)
    with quiet(), torch.random.fork_rng([]):
        parsed = kind.from_dict(kind._decode_special_floats(copy.deepcopy(dict(config))))  # such as an infinite limit
        drop_unusable_padding(parsed)
        attention = model.config.get_text_config(decoder=True)._attn_implementation
        with torch.device("meta"):
            twin = type(model)._from_config(parsed, dtype=dtype, attn_implementation=attention)
        for module in twin.modules():
            # Any module around a buffer may be the one that fills it. The others are skipped, to save time.
            module._is_hf_initialized = not any(map(computed_buffers, module.modules()))
            for key, buffer in computed_buffers(module).items():
                setattr(module, key, torch.zeros_like(buffer, device="cpu"))
        twin.initialize_weights()
    return twin.eval()


def config_change(model: Any, twin: Callable[[], Any], changed: Mapping[str, Any]) -> Change | None:
    """`twin` gives the model that its own config builds."""
    try:
        plain, other = (dict(each.named_modules()) for each in (twin(), without_weights(model, changed, model.dtype)))
    except Exception:  # the model refuses these arguments
        return None
    settings = [
        setting
        for path, module in model.named_modules()
        if path in plain and type(other.get(path)) is type(plain[path]) is type(module)
        for setting in _differences(module, plain[path], other[path], model.device)
    ]
    configs = {
        id(module.config): (module.config, plain[path].config, other[path].config)
        for path, module in model.named_modules()
        if isinstance(getattr(other.get(path), "config", None), transformers.PreTrainedConfig) and path in plain
    }
    for live, before, after in configs.values():  # a forward reads some keys straight from the config
        known = (key for key in vars(after) if hasattr(type(after), key))
        settings += [(live, key, vars(after)[key]) for key in known if _differs(before, after, key)]
    return partial(with_attributes, settings) if settings else None


def _differences(module: Any, plain: Any, other: Any, device: Any) -> Iterator[Setting]:
    """Yield what `other` sets otherwise. Weights are left out, and so are modules that hold any."""
    yield from ((module, key, value) for key, value in vars(other).items() if _differs(plain, other, key))
    for key, buffer in computed_buffers(other).items():
        old = getattr(plain, key, None)
        if old is None or not torch.equal(old, buffer):
            yield module, key, buffer.to(device)
    for key, child in other.named_children():
        if type(child) is not type(getattr(plain, key, None)) and not child.state_dict():
            yield module, key, child


def _differs(plain: Any, other: Any, key: str) -> bool:
    value = vars(other)[key]
    # The text of a value is compared, since a list may hold tensors without data.
    return not key.startswith("_") and isinstance(value, _PLAIN) and repr(value) != repr(vars(plain).get(key))
