"""Recognises the rescaling of AWQ and SmoothQuant, which no file declares in full.

They divide the outputs of one module by a scale for each channel, and multiply the inputs of the next by it. The
scales are read from the first module. They are honest only if the modules that follow cancel them.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from cacheoracle.causes import kinds
from cacheoracle.tensors.dtypes import Array
from cacheoracle.weights.pairs import ConverterStep, WeightPair

CLEAR_EFFECT = 10  # standard errors
_ATTENTION_INPUTS = r"(self_attn\.(q|k|v|qkv|q_a)_proj|self_attn\.kv_a_proj_with_mqa|linear_attn\.in_proj_\w+)"
_MLP_INPUTS = r"(mlp|block_sparse_moe)\.(.*\.)?((gate|up|gate_up)_proj|w1|w3|gate|shared_expert_gate)"
# The end of a module's name, and the ends of those that read its output. Norms come first, as they are stored exactly.
_READERS = {
    "input_layernorm": _ATTENTION_INPUTS,
    "post_attention_layernorm": _MLP_INPUTS,
    "pre_feedforward_layernorm": _MLP_INPUTS,
    "v_proj": "o_proj",
    "qkv_proj": "o_proj",
    "up_proj": "down_proj",
    "gate_up_proj": "down_proj",
    "w3": "w2",
}


def rescaled(pairs: Mapping[str, WeightPair], misfits: set[str], head_dim: int | None) -> dict[str, WeightPair]:
    """Return the pairs that were rescaled, with that as a further step. Only modules near a misfit are tried."""
    present = {name: pair for name, pair in pairs.items() if pair.converted}
    if not any(pair.allowed.quantized for pair in present.values()):
        return {}
    known = {_module(pair): name for name, pair in present.items() if not name.endswith("bias")}
    siblings: dict[str, list[str]] = {}
    for module in known:
        for dot in re.finditer(r"\.", module):
            siblings.setdefault(module[: dot.end()], []).append(module)
    changed: dict[str, WeightPair] = {}
    for ending, pattern in _READERS.items():
        for module in (each for each in known if each.endswith(f".{ending}")):
            parent = module.removesuffix(ending)
            readers = [known[each] for each in siblings[parent] if re.fullmatch(pattern, each[len(parent) :])]
            bias = known[module].removesuffix("weight") + "bias"
            writers = [known[module], *([bias] if bias in present else [])]
            # A norm is stored finely enough to show any scales itself.
            if readers and misfits & {*writers, *([] if ending.endswith("norm") else readers)}:
                first, second = ([changed.get(name, present[name]) for name in names] for names in (writers, readers))
                with np.errstate(all="ignore"):
                    changed |= {pair.name: pair for pair in _folded(first, second, head_dim)}
    return changed


def _module(pair: WeightPair) -> str:
    """Name a module as transformers does, or as mlx-lm does once it has stacked the experts."""
    name = pair.sources[0].name if pair.name.startswith("blk.") else pair.name
    return name.removesuffix(".weight")


def _folded(writers: list[WeightPair], readers: list[WeightPair], head_dim: int | None) -> Iterator[WeightPair]:
    """Yield the pairs with the scales applied, if that brings the readers closer to their converted weights."""
    writer = writers[0]
    assert writer.converted
    actual, expected = writer.converted.read(), writer.expected()
    if actual.shape != expected.shape:
        return
    is_norm, width = actual.ndim == 1, readers[0].sources[0].shape[-1]
    offsets = (0.0, 1.0) if is_norm else (0.0,)  # some norms multiply by 1 + w
    options = []
    for offset in offsets:
        scales = (actual + offset) / (expected + offset) if is_norm else _row_gains(actual, expected)
        scales = np.where(np.isfinite(scales) & (scales > 0), scales, 1).astype(np.float32)
        if not is_norm:
            scales[..., : max(scales.shape[-1] - width, 0)] = 1  # a fused module's last part is the one that is read
        if (inputs := _for_inputs(scales, width, head_dim)) is not None and (scales != 1).any():
            options.append((_squared_error(readers, inputs), offset, scales, inputs))
    if not (options := [option for option in options if np.isfinite(option[0])]):
        return
    error, offset, scales, inputs = min(options, key=lambda option: option[0])
    # Scales that are only the writer's rounding would win half the time, so their effect must stand clear of the noise.
    effect = sum(float(np.linalg.norm(each.expected() * (1 / inputs[..., None, :] - 1))) ** 2 for each in readers)
    variance = error / sum(each.converted.size for each in readers if each.converted)
    if not (effect > CLEAR_EFFECT**2 * variance and error < _squared_error(readers, np.ones(width, np.float32))):
        return
    yield _with_step(writer, scales if is_norm else scales[..., None], offset)
    yield from (_with_step(bias, scales, 0.0) for bias in writers[1:])
    yield from (_with_step(reader, 1 / inputs[..., None, :], 0.0) for reader in readers)


def _row_gains(actual: Array, expected: Array) -> Array:
    return np.asarray(np.einsum("...j,...j->...", actual, expected) / np.einsum("...j,...j->...", expected, expected))


def _for_inputs(scales: Array, width: int, head_dim: int | None) -> Array | None:
    """Return the scale of each input of the next module. Several query heads may read one value head."""
    if scales.shape[-1] >= width:
        return scales[..., -width:]
    if scales.ndim > 1 or not head_dim or width % len(scales) or len(scales) % head_dim:
        return None
    return np.repeat(scales.reshape(-1, head_dim), width // len(scales), 0).ravel()


def _squared_error(readers: list[WeightPair], inputs: Array) -> float:
    total = 0.0
    for reader in readers:
        assert reader.converted
        expected = reader.expected()
        stacks_agree = inputs.ndim == 1 or inputs.shape[:-1] == expected.shape[:-2]
        if reader.converted.shape != expected.shape or expected.shape[-1] != inputs.shape[-1] or not stacks_agree:
            return np.inf
        total += float(np.linalg.norm(reader.converted.read() - expected / inputs[..., None, :])) ** 2
    return total


def _with_step(pair: WeightPair, scales: Array, offset: float) -> WeightPair:
    text = "the channel scales that its neighbours were given"
    step = ConverterStep(text, kinds.SCALE_FACTOR, partial(_times, scales, offset), rescales=True)
    return replace(pair, steps=(*pair.steps, step))


def _times(scales: Array, offset: float, values: Array) -> Array:
    return np.asarray((values + offset) * scales - offset)
