"""Mistakes in rotary embeddings: the pairing, the frequencies and the positions, also in the queries or keys alone."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from cacheoracle.causes import kinds
from cacheoracle.causes.rope.config import RopeSchedule
from cacheoracle.mistakes.attention import key_positions
from cacheoracle.mistakes.mistake import Mistake, Model, Parameter, distinct_groups
from cacheoracle.reference.editing.operations import Attention, Rope, Site
from cacheoracle.tensors.bits import round_to, values
from cacheoracle.tensors.dtypes import BFLOAT16, FLOAT16, Array, DType


def mistakes(model: Model) -> Iterator[Mistake]:
    ropes = model.structure.find(Rope)
    schedules = {site: _schedule(model, rope) for site, rope in ropes.items()}
    queries = _queries(ropes)
    keys = [site for site in ropes if site not in queries]
    for which, sites in distinct_groups({"": ropes, " of the queries": queries, " of the keys": keys}):
        yield Mistake(kinds.ROPE_MISSING, f"leaves out RoPE{which}", sites, partial(replace, frequencies=np.empty(0)))
        yield from _pairings(which, {site: ropes[site] for site in sites}, schedules)
        yield from _frequencies(model, which, {site: ropes[site] for site in sites}, schedules)
        if model.shows_keys or sites != keys:  # else moving the keys is the same as moving the queries back
            yield from _positions(model, which, sites)
    yield from _precisions(model, list(ropes))
    if model.shows_keys:
        yield _unrotated_cache(model, {site: ropes[site] for site in keys})


def _unrotated_cache(model: Model, ropes: dict[Site, Rope]) -> Mistake:
    """This engine is right. It rotates the keys when it reads them, or it dumps them too early."""
    by_block = {(site.layer, site.parent): rope for site, rope in ropes.items()}
    readers = [site for site in model.structure.find(Attention) if (site.layer, site.parent) in by_block]

    def change(each: Rope | Attention) -> Rope | Attention:
        if isinstance(each, Rope):
            return replace(each, frequencies=np.empty(0))
        rope = replace(by_block[each.site.layer, each.site.parent], x=each.keys, positions=key_positions(each))
        return replace(each, keys=rope.run())

    text = "attends correctly, but its dump holds the keys before RoPE"
    return Mistake(kinds.ROPE_LAYOUT, text, [*ropes, *readers], change, {"rotated": False}, by_layer=False)


def _queries(ropes: dict[Site, Rope]) -> list[Site]:
    """Of an attention's two rotations, the one with more heads is the queries'. Among equals it is the first."""
    pairs: dict[tuple[int | None, str, int], list[Site]] = {}
    for site in ropes:
        pairs.setdefault((site.layer, site.parent, site.turn // 2), []).append(site)
    return [max(sites, key=lambda site: ropes[site].x.size) for sites in pairs.values()]


def _pairings(which: str, ropes: dict[Site, Rope], schedules: dict[Site, RopeSchedule]) -> Iterator[Mistake]:
    pairs = "neighbouring dims (2i, 2i + 1)", "the two halves (i, i + half)"
    for interleaved in (False, True):
        sites = [site for site in ropes if ropes[site].interleaved == interleaved]
        text = f"pairs {pairs[interleaved]} in RoPE{which}, where the model pairs {pairs[not interleaved]}"
        yield Mistake(kinds.ROPE_PAIRING, text, sites, partial(replace, interleaved=not interleaved))
    yield Mistake(
        kinds.ROPE_PAIRING,
        f"rotates the wrong way in RoPE{which}",
        ropes,
        _frequency_change(lambda rope: -rope.frequencies),
    )

    some_dims = [site for site, rope in ropes.items() if rope.dims < rope.x.shape[-1]]
    padded = _frequency_change(lambda rope: np.pad(rope.frequencies, (0, (rope.x.shape[-1] - rope.dims) // 2)))
    text = f"pairs dims across the whole head in RoPE{which}, and not within its rotary part"
    yield Mistake(kinds.ROPE_PAIRING, text, [site for site in some_dims if not ropes[site].interleaved], padded)
    whole = _frequency_change(lambda rope: _plain(schedules[rope.site].base, rope.x.shape[-1]))
    yield Mistake(kinds.ROPE_PAIRING, f"rotates the whole head in RoPE{which}, and not only a part", some_dims, whole)
    half = _frequency_change(lambda rope: _plain(schedules[rope.site].base, rope.dims // 4 * 2))
    yield Mistake(kinds.ROPE_PAIRING, f"rotates only half of the rotary dims in RoPE{which}", ropes, half)
    stretched = _frequency_change(lambda rope: _plain(schedules[rope.site].base, rope.x.shape[-1])[: rope.dims // 2])
    text = f"takes the frequencies of RoPE{which} from the head's size, and not from its rotary part's"
    yield Mistake(kinds.ROPE_FREQUENCY, text, some_dims, stretched)


def _frequencies(
    model: Model, which: str, ropes: dict[Site, Rope], schedules: dict[Site, RopeSchedule]
) -> Iterator[Mistake]:
    def with_base(rope: Rope, base: float) -> Rope:
        own = schedules[rope.site]
        ratios = replace(own, base=base).frequencies(rope.dims) / own.frequencies(rope.dims)
        return replace(rope, frequencies=rope.frequencies * ratios)

    bases = {site: schedules[site].base for site, rope in ropes.items() if rope.dims >= 4}
    for base in dict.fromkeys(bases.values()):
        others = (*model.guess("base"), *bases.values(), 1e4, 1e5, 1e6, base / 10)
        yield Mistake(
            kinds.ROPE_FREQUENCY,
            f"uses the base {{}} in RoPE{which}, where the model has {base:,.7g}",
            [site for site in bases if bases[site] == base],
            with_base,
            parameter=Parameter("base", base, tuple(each for each in (1.05 * base, *others) if each != base)),
        )
    scaled = [
        site
        for site in bases
        if not np.allclose(ropes[site].frequencies, _plain(bases[site], ropes[site].dims), 1e-3, 0)
    ]
    unscaled = _frequency_change(lambda rope: _plain(schedules[rope.site].base, rope.dims))
    yield Mistake(
        kinds.ROPE_FREQUENCY,
        f"ignores the scaling of the frequencies in RoPE{which}",
        scaled,
        unscaled,
        {"scale": 1, "scaling": "none"},
    )
    own = float(f"{next(iter(ropes.values())).frequencies[0]:.6g}")  # linear scaling slows even the fastest pair
    yield Mistake(
        kinds.ROPE_FREQUENCY,
        f"multiplies the positions in RoPE{which} by {{}}",
        ropes,
        lambda rope, value: replace(rope, positions=rope.positions * value / own),
        parameter=Parameter(
            "scale", own, (1.002 * own, *(own * each for each in (0.5, 0.25, 0.125, 2)), *model.guess("scale"))
        ),
    )


def _positions(model: Model, which: str, sites: list[Site]) -> Iterator[Mistake]:
    def moved(text: str, place: Callable[..., Array], parameter: Parameter | None = None, **params: int) -> Mistake:
        def change(rope: Rope, *value: float) -> Rope:
            return replace(rope, positions=place(rope.positions, *map(round, value)))

        return Mistake(kinds.ROPE_OFFSET, text, sites, change, params, parameter)

    count, bad = model.tokens, model.first_bad_position
    guesses = 1, -1, 2, -2, 4, 8, count, *model.guess("offset")
    offset = Parameter("offset", 0, guesses, bounds=(-(1 << 20), 1 << 20))
    if which or model.shows_keys:  # else it changes nothing, since attention sees only distances
        yield moved(f"adds {{}} to each position in RoPE{which}", lambda at, offset: at + offset, offset, position=0)
    if bad is not None:
        starts = [min(max(each, 1), count - 1) for each in (bad, bad - 1, count // 2, count - 4)]
        start = Parameter("position", count, (*starts, *model.guess("position")), bounds=(1, count))
        later: dict[str, Callable[[Array, int], Array]] = {
            "uses the position 0 in RoPE{which}, from position {{}} on": lambda at, first: at * (at < first),
            "counts from 0 again in RoPE{which}, at position {{}}": lambda at, first: at - first * (at >= first),
            "counts from 0 again in RoPE{which}, every {{}} tokens": lambda at, first: at % first,
            "stops counting in RoPE{which} at position {{}}": lambda at, first: np.minimum(at, first),
        }
        yield from (moved(text.format(which=which), place, start) for text, place in later.items() if model.starts_late)
        yield moved(
            f"takes the offset for RoPE{which} after the cache has grown (a prefill of {{}} tokens, then single ones)",
            lambda at, prefill: at + np.where(at < prefill, prefill, 1),
            Parameter("prefill", 0, tuple(max(count - rest, 1) for rest in (1, 4, 8, 16)), bounds=(1, count)),
        )


def _precisions(model: Model, sites: list[Site]) -> Iterator[Mistake]:
    def held_in(dtype: DType, what: str, rope: Rope) -> Rope:
        def rounded(numbers: Array) -> Array:
            return values(round_to(numbers, dtype), dtype)

        if what == "positions":
            return replace(rope, positions=rounded(rope.positions))
        rope = replace(rope, angles=rounded) if "angles" in what else rope
        return replace(rope, frequencies=rounded(rope.frequencies)) if "frequencies" in what else rope

    for dtype in (BFLOAT16, FLOAT16):
        inexact = ["positions"] if model.tokens > 2 ** (dtype.mantissa + 1) else []
        for what in (*inexact, "angles", "frequencies", "frequencies and angles"):
            text, params = f"holds the {what} of RoPE in {dtype}", {"dtype": dtype.name, "rounded": what}
            yield Mistake(kinds.ROPE_POSITION_PRECISION, text, sites, partial(held_in, dtype, what), params)


def _frequency_change(frequencies: Callable[[Rope], Array]) -> Callable[[Rope], Rope]:
    return lambda rope: replace(rope, frequencies=frequencies(rope))


def _schedule(model: Model, rope: Rope) -> RopeSchedule:
    """Return the config's base and scaling if they give these frequencies. Some scalings depend on the base."""
    for base, scaling in model.config.ropes(rope.site.layer):
        for each in scaling, {**scaling, "long_factor": scaling.get("short_factor")}:
            if np.allclose(RopeSchedule(base, each).frequencies(rope.dims), rope.frequencies, 1e-3, 0):
                return RopeSchedule(base, each)
    return RopeSchedule(_base(rope))


def _base(rope: Rope) -> float:
    """The two fastest pairs give the base, as most scalings treat them alike."""
    if rope.dims < 4 or not rope.frequencies[1] > 0:
        return 1e4
    return float(f"{float(rope.frequencies[0] / rope.frequencies[1]) ** (rope.dims / 2):.4g}")


def _plain(base: float, dims: int) -> Array:
    return np.asarray(base ** (-np.arange(0, dims, 2) / dims))
