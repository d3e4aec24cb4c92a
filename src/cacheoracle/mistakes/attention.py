"""Mistakes in attention: the scale and the cap of its scores, its mask, and which heads belong together."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from cacheoracle.causes import kinds
from cacheoracle.mistakes.mistake import Mistake, Model, Parameter
from cacheoracle.reference.editing.operations import Attention, ModuleOutput, Site, causal_mask
from cacheoracle.reference.editing.structure import LOGITS
from cacheoracle.tensors.dtypes import Array

_OWN_HEAD = "h // (n_heads / n_kv_heads)"


def mistakes(model: Model) -> Iterator[Mistake]:
    yield from _logit_caps(model)
    found = model.structure.find(Attention)
    if not found:
        return
    first = next(iter(found.values()))
    root = math.sqrt(first.queries.shape[-1])
    usual = 1 / first.scale, 1 / root, 1 / (root * first.scale), 1 / math.sqrt(first.queries.shape[1])
    factor = Parameter("factor", 1, (1.05, 0.5, 2, *usual))
    text = f"multiplies the attention scores by {{}}, on top of the model's scale of {first.scale:.4g}"
    yield Mistake(kinds.SCORE_SCALE, text, found, _scaled, parameter=factor)

    for cap in {each.softcap for each in found.values() if each.softcap}:
        sites = [site for site in found if found[site].softcap == cap]
        yield Mistake(
            kinds.SOFTCAP, f"does not cap the attention scores at {cap:g}", sites, partial(replace, softcap=None)
        )
        text = f"caps the attention scores at {{}}, where the model has {cap:g}"
        yield Mistake(kinds.SOFTCAP, text, sites, lambda each, value: replace(each, softcap=value), parameter=_cap(cap))
    with_sinks = [site for site in found if found[site].sinks is not None]
    yield Mistake(kinds.STEP_SKIPPED, "leaves out the attention sinks", with_sinks, partial(replace, sinks=None))

    yield from _masks(model, found)
    grouped = [site for site, each in found.items() if 1 < each.keys.shape[1] < each.queries.shape[1]]
    several = [site for site, each in found.items() if each.keys.shape[1] > 1]
    mappings: list[tuple[str, list[Site], Callable[[Array, int, int], Array]]] = [
        (f"head h % n_kv_heads instead of {_OWN_HEAD}", grouped, lambda h, group, count: h % count),
        ("the first head", several, lambda h, group, count: 0 * h),
        (
            f"head h // n_kv_heads instead of {_OWN_HEAD}",
            grouped,
            lambda h, group, count: h // count % count,
        ),
        ("the next head after its own", several, lambda h, group, count: (h // group + 1) % count),
        ("the heads in reverse order", several, lambda h, group, count: count - 1 - h // group),
    ]
    shape = first.queries.shape[1], first.keys.shape[1]
    seen = {tuple(_mapped(lambda h, group, count: h // group, *shape))}
    for text, sites, mapping in mappings:
        if (order := tuple(_mapped(mapping, *shape))) not in seen:  # with few heads, several mappings are the same
            seen.add(order)
            yield Mistake(
                kinds.HEAD_MAPPING,
                f"gives query head h the keys and values of {text}",
                sites,
                lambda each, mapping=mapping: replace(
                    each, kv_heads=_mapped(mapping, each.queries.shape[1], each.keys.shape[1])
                ),
            )


def _scaled(attention: Attention, factor: float) -> Attention:
    """Latent attention passes the rotary part of its scores as a bias, so that is scaled too."""
    bias = None if attention.bias is None else attention.bias * factor
    return replace(attention, scale=attention.scale * factor, bias=bias)


def _mapped(mapping: Callable[[Array, int, int], Array], heads: int, kv_heads: int) -> Array:
    return mapping(np.arange(heads), heads // kv_heads, kv_heads)


def _cap(correct: float) -> Parameter:
    return Parameter("cap", correct, (0.8 * correct, 2 * correct, correct / 4), power=-2)


def _logit_caps(model: Model) -> Iterator[Mistake]:
    if (cap := model.config.number("final_logit_softcapping", "logits_soft_cap")) is None:
        return

    def capped(logits: ModuleOutput, other: float | None = None) -> ModuleOutput:
        plain = cap * np.arctanh(np.clip(logits.output.astype(np.float64) / cap, -1 + 1e-9, 1 - 1e-9))
        return replace(logits, output=(other * np.tanh(plain / other) if other else plain).astype(np.float32))

    yield Mistake(kinds.SOFTCAP, f"does not cap the logits at {cap:g}", [LOGITS], capped)
    yield Mistake(
        kinds.SOFTCAP, f"caps the logits at {{}}, where the model has {cap:g}", [LOGITS], capped, parameter=_cap(cap)
    )
    capping = [site for site, each in model.structure.find(Attention).items() if each.softcap]
    if capping:
        yield Mistake(
            kinds.SOFTCAP,
            "caps neither the attention scores nor the logits",
            [*capping, LOGITS],
            lambda each: replace(each, softcap=None) if isinstance(each, Attention) else capped(each),
            by_layer=False,
        )


def key_positions(attention: Attention) -> Array:
    end = attention.step.start + attention.step.length
    return np.arange(end - attention.keys.shape[2], end)


def _ages(attention: Attention) -> Array:
    """Return how many positions each key lies before each query."""
    return np.asarray(np.arange(-attention.queries.shape[2], 0)[:, None] - np.arange(-attention.keys.shape[2], 0))


def _masks(model: Model, found: dict[Site, Attention]) -> Iterator[Mistake]:
    count = model.tokens
    square = {site: each for site, each in found.items() if each.visible.shape[-2:] == (count, count)}

    def mask(
        text: str, sites: list[Site], visible: Callable[..., Array], parameter: Parameter | None = None
    ) -> Mistake:
        def change(attention: Attention, *value: float) -> Attention:
            return replace(attention, visible=visible(attention, *map(round, value)))

        return Mistake(kinds.ATTENTION_MASK, text, sites, change, parameter=parameter)

    def whole_number(name: str, correct: int, *guesses: int) -> Parameter:
        near = () if (bad := model.first_bad_position) is None else (bad, bad - 1)
        spread = (*near, *guesses, count // 2, count // 4, 3 * count // 4)
        return Parameter(name, correct, tuple(min(max(each, 1), count) for each in spread), bounds=(1, count))

    def window(attention: Attention, size: int | None = None) -> Array:
        return causal_mask(attention.queries.shape[2], attention.keys.shape[2], size)

    everywhere, windowed = list(square), [site for site in square if square[site].window]
    text = "has no attention mask, so each token sees the later ones"
    yield mask(text, everywhere, lambda each: np.ones_like(each.visible))
    if windowed:
        text = "masks what lies before the window, but not the later tokens"
        yield mask(text, everywhere, lambda each: each.visible | (_ages(each) < 0))
    yield mask("lets each token see the next one", everywhere, lambda each: each.visible | (_ages(each) == -1))
    hidden: dict[str, Callable[[Array, Array], Array]] = {
        "hides each token from itself": lambda age, key: (age == 0) & (key > 0),
        "hides each token from itself, the first one too": lambda age, key: age == 0,
        "hides the first token from the others": lambda age, key: (age != 0) & (key == 0),
    }
    for text, hides in hidden.items():
        yield mask(text, everywhere, lambda each, hides=hides: each.visible & ~hides(_ages(each), key_positions(each)))

    sizes = {each.window for each in square.values() if each.window}
    for size in sorted(sizes):
        sites = [site for site in windowed if square[site].window == size]
        yield mask(f"ignores the window of {size} tokens", sites, window)
        text = f"uses a window of {{}} tokens, where the model has {size}"
        yield mask(text, sites, window, whole_number("window", size, size + 1, size - 1, 2 * size))
        full = [site for site in square if site not in windowed]
        yield mask(f"applies the window of {size} tokens where the model has none", full, partial(window, size=size))
        layers = {site.layer: site in sites for site in square if site.layer is not None}
        patterns = {"in just the layers that should have none": {layer: not has for layer, has in layers.items()}}
        has_window = list(layers.values())
        period = next(n for n in range(1, len(layers) + 2) if has_window[n:] == has_window[:-n])
        for shift, text in ((-1, "one layer late"), (1, "one layer early")):
            patterns[text] = {layer: has_window[(at + shift) % period] for at, layer in enumerate(layers)}
        for text, pattern in patterns.items() if layers else ():
            wrong = mask(
                f"applies the window {text}",
                [site for site in square if pattern[int(site.layer or 0)] != (site in sites)],
                lambda each, size=size: window(each, None if each.window else size),
            )
            yield replace(wrong, by_layer=False)

    if model.starts_late:
        if not sizes:
            yield mask(
                "applies a window of {} tokens where the model has none",
                everywhere,
                window,
                whole_number("window", count),
            )
        yield mask(
            "lets tokens see only their own chunk of {} tokens",
            everywhere,
            lambda each, size: (
                each.visible & ((key_positions(each) + _ages(each)) // size == key_positions(each) // size)
            ),
            whole_number("position", count),
        )
    if model.first_bad_position is not None:
        yield mask(
            "has no attention mask within the first {} tokens",
            everywhere,
            lambda each, size: each.visible | (key_positions(each) < size),
            whole_number("tokens", 1, count - 1),
        )
