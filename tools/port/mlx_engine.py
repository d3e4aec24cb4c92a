"""mlx-lm itself as an engine, with mistakes planted in any architecture by changing weights or patching functions."""

import contextlib
import copy
import itertools
import json
import sys
from dataclasses import dataclass
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten, tree_map_with_path
from mlx_lm.models.cache import make_prompt_cache, save_prompt_cache
from mlx_lm.utils import load_model

from port.cases import Answer

MLPS = ("mlp", "feed_forward", "ffn", "block_sparse_moe", "moe", "mlp_block", "shared_mlp", "mlps")
MIXERS = ("self_attn", "attn", "attention", "linear_attn", "mixer", "temporal_block", "mamba", "conv")
SIBLINGS = (("gate_proj", "up_proj"), ("w1", "w3"), ("k_proj", "v_proj"))
GATHER_MM = mx.gather_mm


def widened_gather_mm(x, weight, *arguments, **options):
    """MLX's CPU has this kernel in float32 alone."""
    return GATHER_MM(x.astype(mx.float32), weight.astype(mx.float32), *arguments, **options).astype(x.dtype)


def split_linear(linear, x):
    """Add up each half of the products on its own, as a split-K kernel does, so that no bits are the reference's."""
    half, weight = x.shape[-1] // 2, linear.weight
    result = x[..., :half] @ weight[:, :half].T + x[..., half:] @ weight[:, half:].T
    return result + linear.bias if "bias" in linear else result


def load(folder, dtype):
    mx.disable_compile()  # the CPU's JIT calls a C++ compiler for each function
    model, _ = load_model(folder)
    for module in model.modules():
        # The experts' activation is a default argument, so all layers of all models would share a plant in it.
        if "activation" in module:
            module.activation = copy.deepcopy(module.activation)
    may_cast = getattr(model, "cast_predicate", lambda path: True)

    def cast(path, array):
        return array.astype(dtype) if mx.issubdtype(array.dtype, mx.floating) and may_cast(path) else array

    model.update(tree_map_with_path(cast, model.parameters()))
    return model


def forward(model, tokens):
    cache = make_prompt_cache(model)
    with mock.patch.object(mx, "gather_mm", widened_gather_mm), mock.patch.object(nn.Linear, "__call__", split_linear):
        return cache, model(mx.array([tokens]), cache=cache)[:, -1:]


def dump(model, tokens, native):
    """Write the cache and the last logits, and return the floating-point tensors that were written."""
    cache, logits = forward(model, tokens)
    native.mkdir(parents=True, exist_ok=True)
    save_prompt_cache(str(native / "cache.safetensors"), cache)
    mx.save_safetensors(str(native / "logits.safetensors"), {"logits": logits})
    (native / "tokens.json").write_text(json.dumps(tokens))
    tensors = mx.load(str(native / "cache.safetensors")) | {"logits": logits}
    floats = {name: it for name, it in tensors.items() if it.size and mx.issubdtype(it.dtype, mx.floating)}
    # Some models give unused tokens a logit of minus infinity.
    return {name: np.nan_to_num(np.array(it.astype(mx.float32)), nan=np.nan, neginf=0) for name, it in floats.items()}


def around(module, wrapper):
    """Make one module run `wrapper(call, *arguments)` in place of its own call."""
    base = type(module)

    def call(self, *arguments, **options):
        return wrapper(lambda: base.__call__(self, *arguments, **options), *arguments)

    object.__setattr__(module, "__class__", type(base.__name__, (base,), {"__call__": call}))


@dataclass(frozen=True)
class Site:
    layer: int | None
    path: str  # within the layer
    module: nn.Module

    @property
    def name(self):
        return self.path.rpartition(".")[2]

    @property
    def is_norm(self):
        return "norm" in type(self.module).__name__.lower()


def sites(model):
    found = [Site(n, path, it) for n, layer in enumerate(model.layers) for path, it in layer.named_modules()]
    found += [Site(None, path, it) for path, it in model.named_modules()]
    unique = {id(site.module): site for site in reversed(found)}
    return sorted(unique.values(), key=lambda site: (site.layer is None, site.layer, site.path))


def some_layers(rng, found):
    """Keep all sites, or now and then those of one layer."""
    layers = sorted({site.layer for site in found} - {None})
    if layers and rng.random() < 0.25:
        layer = rng.choice(layers)
        return [site for site in found if site.layer == layer]
    return found


def one_path(rng, found):
    path = rng.choice(sorted({site.path for site in found})) if found else None
    return [site for site in found if site.path == path]


def planted(cause, what, found, among, **params):
    """Describe a plant. Its layer must be named only if the same mistake could be in others too."""
    if not found:
        return None
    layers = {site.layer for site in found}
    if len(layers) == 1 and None not in layers and len({site.layer for site in among}) > 1:
        return f"{what} in layer {min(layers)}", Answer((cause,), params | {"layer": min(layers)}, tuple(layers))
    return what, Answer((cause,), params, tuple(layers))


def neutral_weight(norm):
    """Return 1 for a norm that multiplies by its weight, and 0 for one that multiplies by 1 + weight."""
    kept, x = norm.weight, mx.cos(mx.arange(norm.weight.size)).reshape(1, 1, -1)
    norm.weight = mx.zeros_like(kept)
    try:
        return int(mx.array_equal(norm(x), norm(-x)).item())
    finally:
        norm.weight = kept


def wrong_gain(rng, model, tokens):
    norms = [site for site in sites(model) if site.is_norm and "weight" in site.module]
    among = norms if rng.random() < 0.5 else one_path(rng, norms)
    found, dropped = some_layers(rng, among), rng.random() < 0.4
    for norm in (site.module for site in found):
        norm.weight = mx.zeros_like(norm.weight) + neutral_weight(norm) if dropped else norm.weight + 1
    where = "every norm" if among is norms or not among else among[0].path
    return planted("norm-gain", f"gain {'dropped' if dropped else 'plus one'}: {where}", found, among)


def silu(x):
    return x * mx.sigmoid(x)


def gelu(x):
    return x * (1 + mx.erf(x / 2**0.5)) / 2


def relu(x):
    return mx.maximum(x, 0)


def activation_patches(replace):
    """Yield the owner, name and replacement of each activation. `replace` maps a name to another plain function."""
    for name in "silu", "gelu", "gelu_approx", "gelu_fast_approx", "relu2":
        yield nn, name, replace[name]
    written_out = {
        "relu_squared": replace["relu2"],
        "xielu": lambda x, *_: replace["relu2"](x),
        "swiglu_oai": lambda gate, up, *_, **limits: replace["gelu"](gate) * up,
        "_situ": lambda up, gate, *_: replace["silu"](gate) * up,
        "gegelu": lambda x, _: replace["gelu"](x[..., ::2]) * x[..., 1::2],
    }
    for file in [module for name, module in sys.modules.items() if name.startswith("mlx_lm.models.")]:
        yield from ((file, name, function) for name, function in written_out.items() if name in vars(file))


def wrong_activation(rng, model, tokens):
    used = set()

    def noted(function):
        def call(x):
            used.add(function.__name__)
            return function(x)

        return call

    replace = {"silu": noted(rng.choice([gelu, gelu, relu])), "relu2": noted(rng.choice([relu, silu]))}
    replace |= dict.fromkeys(("gelu", "gelu_approx", "gelu_fast_approx"), noted(rng.choice([silu, silu, relu])))
    by_function = {getattr(nn, name): function for name, function in replace.items()}
    by_class = {nn.SiLU: replace["silu"], nn.GELU: replace["gelu"], nn.ReLU2: replace["relu2"]}
    patches = list(activation_patches(replace))

    def patched(call, *_):
        with contextlib.ExitStack() as stack:
            for patch in patches:
                stack.enter_context(mock.patch.object(*patch))
            return call()

    everything = sites(model)
    among = [site for site in everything if site.path.split(".")[0] in MLPS]
    among = among or [site for site in everything if site.path.split(".")[0] in MIXERS]
    for site in (found := some_layers(rng, among)):
        for name, value in vars(site.module).items():
            if callable(value) and value in by_function:
                setattr(site.module, name, by_function[value])
        if function := by_class.get(type(site.module)):
            around(site.module, lambda _, x, function=function: function(x))
        else:
            around(site.module, patched)
    forward(model, tokens)
    return planted("activation", f"activation {', '.join(sorted(used))}", found, among)


def branch_ends(model, tokens, found):
    """Follow each site to the norm that takes its output, if there is one: a norm would undo a factor."""
    outputs, takers = {}, {}

    def record(site, call, *arguments):
        if site.is_norm and arguments:
            takers.update({id(source): site for source, output in outputs.values() if output is arguments[0]})
        result = call()
        if not site.is_norm:
            outputs[id(site)] = site, result[0] if isinstance(result, tuple) else result
        return result

    for site in [*found, *(site for site in sites(model) if site.is_norm)]:
        around(site.module, lambda *arguments, site=site: record(site, *arguments))
    forward(model, tokens)
    return [takers.get(id(site), site) for site in found]


def wrong_scale(rng, model, tokens):
    factor = rng.choice([0.5, 2.0, round(rng.uniform(0.6, 0.85), 2), round(rng.uniform(1.2, 1.8), 2)])
    target, everything = rng.choice(["scores", "branch", "embedding"]), sites(model)

    def scaled(call, *_):
        result = call()
        return (result[0] * factor, *result[1:]) if isinstance(result, tuple) else result * factor

    if target == "scores":
        among = [it for it in everything if "k_proj" in it.module or type(it.module).__name__.endswith("Attention")]
        among = [it for it in among if isinstance(vars(it.module).get("scale"), float)]
        among = [it for it in among if not any(word in type(it.module).__name__ for word in ("Linear", "Delta"))]
        for site in (found := some_layers(rng, among)):
            site.module.scale *= factor
        return planted("score-scale", f"scores times {factor}", found, among, factor=factor)
    if target == "branch":
        among = one_path(rng, [site for site in everything if site.layer is not None and site.path in MLPS + MIXERS])
        found = branch_ends(model, tokens, some_layers(rng, among))
    else:
        tables = [site for site in everything if site.layer is None and isinstance(site.module, nn.Embedding)]
        found = among = [site for site in tables if site.name.startswith(("embed_tokens", "wte", "tok", "word", "emb"))]
        found = found[:1] if branch_ends(model, tokens, found[:1]) == found[:1] else []
    for site in found:
        around(site.module, scaled)
    return found and planted("scale-factor", f"{found[0].path} times {factor}", found, among, factor=factor)


def exchange(first, second):
    ours, theirs = first.parameters(), second.parameters()
    first.update(theirs)
    second.update(ours)


def wrong_weights(rng, model, tokens):
    inside = [site for site in sites(model) if site.layer is not None]
    linears = [site for site in inside if isinstance(site.module, nn.Linear)]
    how = rng.choice(["swap", "swap", "swap", "transpose", "transpose", "borrow"])
    if how == "swap":
        first, second = rng.choice(SIBLINGS)
        among = [site for site in inside if first in site.module and second in site.module]
        among = [site for site in among if shapes(site.module[first]) == shapes(site.module[second])]
        for site in (found := some_layers(rng, among)):
            exchange(site.module[first], site.module[second])
        return planted("weight-swap", f"{first} and {second} swapped", found, among)
    if how == "transpose":
        among = one_path(rng, [site for site in linears if len(set(site.module.weight.shape)) == 1])
        for site in (found := some_layers(rng, among)):
            site.module.weight = site.module.weight.T
        return found and planted("weight-layout", f"{found[0].path} transposed", found, among)
    among = one_path(rng, [site for site in inside if site.path in MLPS + MIXERS])
    pairs = [
        (a, b) for a, b in itertools.pairwise(among) if a.layer + 1 == b.layer and shapes(a.module) == shapes(b.module)
    ]
    if not pairs:
        return None
    source, site = rng.choice(pairs)
    site.module.update(source.module.parameters())
    return planted("weight-swap", f"the previous layer's {site.path}", [site], among)


def shapes(module):
    return {name: array.shape for name, array in tree_flatten(module.parameters())}


PLANTS = {"gain": wrong_gain, "activation": wrong_activation, "scale": wrong_scale, "weight": wrong_weights}
