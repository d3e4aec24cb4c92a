"""Mistakes in loading weights: a dropped bias, a wrong layout, and another module's weights."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from cacheoracle.causes import kinds
from cacheoracle.mistakes.mistake import Mistake, Model, by_path, distinct_groups
from cacheoracle.reference.editing.operations import Activation, Attention, Embedding, Linear, Norm, Site
from cacheoracle.reference.editing.weight import Matrix
from cacheoracle.tensors.dtypes import Array

Weighted = Linear | Norm
_FEW_LAYERS = 12  # in a model with no more, each layer is tried as the source of another layer's weights


def mistakes(model: Model) -> Iterator[Mistake]:
    linears = model.structure.find(Linear)
    weighted: dict[Site, Weighted] = {**linears}
    weighted |= {site: norm for site, norm in model.structure.find(Norm).items() if norm.weight is not None}
    yield from _biases(weighted)
    yield from _layouts({site: each for site, each in linears.items() if _is_small(each) or site.layer is not None})
    yield from _fused_layouts(model, linears)
    yield from _code_orders(model, linears)
    yield from _sibling_swaps(model, weighted)
    yield from _layer_swaps(weighted)


def _is_small(linear: Linear) -> bool:
    """A transposed weight is held whole in float32, twice. A large vocabulary's head would not fit."""
    return math.prod(linear.weight.shape) <= 1 << 25


def _biases(weighted: dict[Site, Weighted]) -> Iterator[Mistake]:
    sites = [site for site, each in weighted.items() if each.bias is not None]
    groups = {"every bias": sites} | {
        f"the biases of the {label}": [site for site in sites if site.kind is kind]
        for label, kind in (("projections", Linear), ("norms", Norm))
    }
    for parent in dict.fromkeys(site.parent for site in sites if site.parent):
        groups[f"the biases in {parent}"] = [site for site in sites if site.parent == parent]
    groups["the query, key and value biases"] = [site for site in sites if site.name[:2] in ("q_", "k_", "v_")]
    groups |= {f"the bias of {path}": members for path, members in by_path(sites).items()}
    for label, members in distinct_groups(groups):
        yield Mistake(kinds.BIAS_DROPPED, f"leaves out {label}", members, partial(replace, bias=None))


def _layouts(linears: dict[Site, Linear]) -> Iterator[Mistake]:
    def reading(order: Callable[[Array], Array]) -> Callable[[Linear], Linear]:
        return lambda linear: replace(linear, weight=linear.weight.by_matrix(order))

    as_columns = reading(lambda matrix: matrix.reshape(matrix.shape[::-1]).T)
    square = [site for site, each in linears.items() if each.weight.shape[-1] == each.weight.shape[-2]]
    in_layers = [site for site in linears if site.layer is not None]
    for label, sites in distinct_groups({**by_path(linears), "every square weight": square, "every weight": in_layers}):
        if set(sites) <= set(square):
            yield Mistake(kinds.WEIGHT_LAYOUT, f"transposes {label}", sites, as_columns)
        else:
            yield Mistake(
                kinds.WEIGHT_LAYOUT, f"reads {label} as [in, out], where it is stored [out, in]", sites, as_columns
            )
            transposed = reading(lambda matrix: matrix.T.reshape(matrix.shape))
            yield Mistake(kinds.WEIGHT_LAYOUT, f"transposes {label}, and reads it in its old shape", sites, transposed)


def _reordered(orders: dict[Site, Array], linear: Linear) -> Linear:
    return linear.then(lambda output: output[..., orders[linear.site]])


def _both_ways(text: str, reverse: str, orders: dict[Site, Array]) -> Iterator[Mistake]:
    inverses = {site: np.argsort(order) for site, order in orders.items()}
    yield Mistake(kinds.WEIGHT_LAYOUT, text, orders, partial(_reordered, orders))
    yield Mistake(kinds.WEIGHT_LAYOUT, reverse, orders, partial(_reordered, inverses))


def _fused_layouts(model: Model, linears: dict[Site, Linear]) -> Iterator[Mistake]:
    by_head: dict[Site, Array] = {}
    rotary: dict[Site, Array] = {}
    thirds: dict[tuple[int, ...], dict[Site, Array]] = {order: {} for order in itertools.permutations(range(3))}
    for place, attention in model.structure.find(Attention).items():
        heads, groups, dim = attention.queries.shape[1], attention.keys.shape[1], attention.keys.shape[-1]
        for site in (site for site in linears if (site.layer, site.parent) == (place.layer, place.parent)):
            rows = np.arange(linears[site].weight.shape[0])
            if len(rows) == (heads + 2 * groups) * dim:
                grouped = np.split(rows.reshape(groups, -1), [heads // groups * dim, (heads // groups + 1) * dim], 1)
                by_head[site] = np.concatenate([part.ravel() for part in grouped])
                for order, table in thirds.items():
                    sizes = [(heads, groups, groups)[part] * dim for part in order]
                    parts = np.split(rows, np.cumsum(sizes)[:2])
                    table[site] = np.concatenate([parts[order.index(part)] for part in range(3)])
            elif site.name in ("q_proj", "k_proj") and len(rows) % dim == dim % 2 == 0:
                rotary[site] = rows.reshape(-1, 2, dim // 2).swapaxes(1, 2).ravel()
    yield from _both_ways(
        "cuts the fused query, key and value weight head by head, and not into three blocks",
        "cuts the fused query, key and value weight into three blocks, and not head by head",
        by_head,
    )
    for order, table in list(thirds.items())[1:]:
        text = f"cuts the fused attention weight in the order {', '.join('qkv'[part] for part in order)}"
        yield Mistake(kinds.WEIGHT_LAYOUT, text, table, partial(_reordered, table))
    yield from _both_ways(
        "interleaves the rows of each head in the query and key weights, as GGUF does, but not its RoPE",
        "undoes an interleaving of the rows of the query and key weights that they do not have",
        rotary,
    )

    gated = {
        (site.layer, site.parent): each.x.shape[-1]
        for site, each in model.structure.find(Activation).items()
        if each.up is not None
    }
    widths = {
        site: each.weight.shape[-2]
        for site, each in linears.items()
        if site._replace(kind=Activation) not in model.structure.operations
    }
    fused = {
        site: np.arange(width) for site, width in widths.items() if width == 2 * gated.get((site.layer, site.parent), 0)
    }
    yield from _both_ways(
        "takes alternate rows of the fused gate and up weight, and not its two halves",
        "takes the two halves of the fused gate and up weight, and not alternate rows",
        {site: rows.reshape(-1, 2).T.ravel() for site, rows in fused.items()},
    )
    halves = {site: np.roll(rows, len(rows) // 2) for site, rows in fused.items()}
    yield Mistake(
        kinds.WEIGHT_SWAP, "swaps the gate and up halves of the fused MLP weight", halves, partial(_reordered, halves)
    )


def _code_orders(model: Model, linears: dict[Site, Linear]) -> Iterator[Mistake]:
    """Codes that share a word share a scale, so unpacking them in another order only moves the weight's columns."""
    tables: dict[Site, Linear | Embedding] = {**linears, **model.structure.find(Embedding)}
    packed = [site for site, each in tables.items() if each.weight.bits in (2, 4, 8)]
    orders: dict[str, Callable[[Array, int], Array]] = {
        "from the top of each word": lambda places, bits: places.reshape(-1, 32 // bits)[:, ::-1],
        "from the top of each byte": lambda places, bits: places.reshape(-1, 8 // bits)[:, ::-1],
        "from big-endian words": lambda places, bits: places.reshape(-1, 4, 8 // bits)[:, ::-1],
        "even ones first in each word": lambda places, bits: places.reshape(-1, 16 // bits, 2).swapaxes(1, 2),
        "as two halves of each block of 32": lambda places, bits: places.reshape(-1, 16, 2).swapaxes(1, 2),
    }

    def change(order: Callable[[Array, int], Array], each: Linear | Embedding) -> Linear | Embedding:
        columns = each.weight.library.put(order(np.arange(each.weight.shape[-1]), int(each.weight.bits or 0)).ravel())
        return with_rows_changed(each, lambda rows: rows[..., columns])

    groups = {
        "": list(packed),
        " in the projections": [site for site in packed if site.kind is Linear],
        " in the layers": [site for site in packed if site.layer is not None],
    }
    for (place, sites), (text, order) in itertools.product(distinct_groups(groups), orders.items()):
        yield Mistake(kinds.WEIGHT_LAYOUT, f"unpacks quantized codes {text}{place}", sites, partial(change, order))


def with_rows_changed(each: Linear | Embedding, change: Callable[[Matrix], Matrix]) -> Linear | Embedding:
    if isinstance(each, Linear):
        return replace(each, weight=each.weight.by_rows(change))
    return each.then(lambda rows: each.weight.library.get(change(each.weight.library.put(rows))))


def _borrowing(text: str, sources: dict[Site, Weighted]) -> Mistake:
    def change(each: Weighted) -> Weighted:
        return replace(each, weight=sources[each.site].weight, bias=sources[each.site].bias)  # type: ignore[arg-type]

    return Mistake(kinds.WEIGHT_SWAP, text, sources, change)


def _fits(one: Weighted, other: Weighted | None) -> bool:
    shapes = {getattr(each.weight, "shape", None) for each in (one, other or one)}
    return type(one) is type(other) and one is not other and len(shapes) == 1


def _sibling_swaps(model: Model, weighted: dict[Site, Weighted]) -> Iterator[Mistake]:
    paths = by_path(site for site in weighted if site.layer is not None)
    everywhere: dict[frozenset[str], dict[Site, Weighted]] = {}  # such as a dense MLP's pair and the experts' pair
    for first, second in itertools.combinations(paths, 2):
        others = {site: site._replace(path=paths[second][0].path) for site in paths[first]}
        pairs = {
            site: other
            for site, other in others.items()
            if site.parent == other.parent and _fits(weighted[site], weighted.get(other))
        }
        if not pairs:
            continue
        forth = {site: weighted[other] for site, other in pairs.items()}
        back = {other: weighted[site] for site, other in pairs.items()}
        everywhere.setdefault(frozenset(site.name for site in forth | back), {}).update(forth | back)
        yield _borrowing(f"swaps the weights of {first} and {second}", forth | back)
        yield _borrowing(f"uses the weights of {second} for {first}", forth)
        yield _borrowing(f"uses the weights of {first} for {second}", back)
    for both, sources in everywhere.items():
        if len(by_path(sources)) > 2:
            yield _borrowing(f"swaps the weights of every {' and '.join(sorted(both))}", sources)

    head, tables = model.structure.head, list(model.structure.find(Embedding).values())
    if head and tables and not model.structure.tied:
        tied = replace(weighted[head], weight=tables[0].weight)  # type: ignore[arg-type]
        if _fits(weighted[head], tied):
            yield _borrowing("uses the embedding as the head, where the model has a head of its own", {head: tied})


def _layer_swaps(weighted: dict[Site, Weighted]) -> Iterator[Mistake]:
    sites = [site for site in weighted if site.layer is not None]
    layers = sorted({int(site.layer or 0) for site in sites})
    sources: dict[str, Callable[[int], int]] = {
        "the previous layer's": lambda layer: layers[max(layers.index(layer) - 1, 0)],
        "the previous layer's (in layer 0 the last one's)": lambda layer: layers[layers.index(layer) - 1],
        "the next layer's": lambda layer: layers[(layers.index(layer) + 1) % len(layers)],
    }
    for fixed in layers if len(layers) <= _FEW_LAYERS else layers[:1]:
        sources[f"layer {fixed}'s"] = partial(lambda fixed, layer: fixed, fixed)
    blocks = {
        block: [site for site in sites if site.path.partition(".")[0] == block]
        for block in dict.fromkeys(site.path.partition(".")[0] for site in sites)
    }
    for label, members in distinct_groups({**blocks, "the whole layer": sites, **by_path(sites)}):
        for text, source in list(sources.items())[: None if len(by_path(members)) > 1 else 4]:
            others = {site: weighted.get(site._replace(layer=source(int(site.layer or 0)))) for site in members}
            found = {site: other for site, other in others.items() if other and _fits(weighted[site], other)}
            yield _borrowing(f"uses {text} weights for {label}", found)
