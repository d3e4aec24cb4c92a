"""Runs a model's `sanitize`, which is all that mlx-lm changes in the weights that it loads or converts.

It runs first on placeholders, whose graph shows which weights go into each result. A result is later computed from
those weights alone, so the model is never in memory as a whole.
"""

import copy
import dataclasses
import io
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm import utils

from cacheoracle.errors import CacheOracleError
from cacheoracle.tensors.dtypes import Array
from cacheoracle.text import clipped
from cacheoracle.weights.checkpoint import Checkpoint
from cacheoracle.weights.pairs import Sanitized, WeightPair

Sanitize = Callable[[dict[str, Any]], dict[str, Any]]


def sanitized(checkpoint: Checkpoint, config: Mapping[str, Any]) -> Sanitized:
    """Return the weights that mlx-lm would load from a checkpoint. Only mlx-lm's own code runs."""
    weights = checkpoint.weights
    if checkpoint.kind != "mlx" and config.get("model_type") == "gpt2":  # mlx-lm knows only the names without this
        weights = {name.removeprefix("transformer."): weight for name, weight in weights.items()}
    sources = list(weights.values())
    with mx.stream(mx.cpu):
        sanitize, defaults = _sanitize_of(checkpoint, config)
        leaves = {f"t{at}": mx.array(1.0) for at in range(len(sources))}
        empty = {name: mx.broadcast_to(leaves[f"t{at}"], each.shape) for at, (name, each) in enumerate(weights.items())}
        try:
            results = sanitize(dict(empty))
        except (LookupError, ValueError) as error:
            raise CacheOracleError(
                f"mlx-lm cannot load {checkpoint.path}: {type(error).__name__} {clipped(str(error), 200)}. "
                "A tensor is missing or has another shape: convert the model again."
            ) from None
    unchanged, names, pairs = {id(each): at for at, each in enumerate(empty.values())}, list(weights), []
    for name, result in results.items():
        if id(result) in unchanged:
            pairs.append(WeightPair(name, (sources[unchanged[id(result)]],)))
            continue
        graph = io.StringIO()
        mx.export_to_dot(graph, result, **leaves)
        used = sorted({int(at) for at in re.findall(r'"t(\d+)" ->', graph.getvalue())})
        if not used:
            raise CacheOracleError(
                f"How mlx-lm makes {name} from {checkpoint.path} is unknown, so nothing was judged. "
                "Test the converted model with `cacheoracle check`."
            )
        join = partial(_computed, sanitize, empty, [names[at] for at in used], name)
        pairs.append(WeightPair(name, tuple(sources[at] for at in used), join, computed=True))
    return Sanitized(pairs, {name: tuple(result.shape) for name, result in results.items()}, defaults)


def _sanitize_of(checkpoint: Checkpoint, config: Mapping[str, Any]) -> tuple[Sanitize, dict[str, Any]]:
    """Return the model's `sanitize`, and the value that it takes for each key that a config leaves out."""
    model_type = config.get("model_type")
    try:
        if "model_file" in config or not re.fullmatch(r"[\w-]+", str(model_type)):
            raise ValueError("it is not one of mlx-lm's own")
        model_class, arguments = utils._get_classes(dict(config))
        model = model_class(arguments.from_dict(copy.deepcopy(dict(config))))
    except (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise CacheOracleError(
            f"mlx-lm cannot build the {model_type!s:.40} model of {checkpoint.path} "
            f"({clipped(str(error).rstrip('.'), 160)}). The conventions of that architecture are unknown, so nothing "
            "was judged. Check config.json, or install a version of mlx-lm that has the model."
        ) from None
    stated = {each.name: each.default for each in dataclasses.fields(arguments)}
    defaults = {name: value if isinstance(value, int | float | str) else None for name, value in stated.items()}
    # A wrapper hands text_config to another class, whose defaults these are not.
    return partial(_on_a_copy, model), {} if "text_config" in config else defaults


def _on_a_copy(model: Any, weights: dict[str, Any]) -> dict[str, Any]:
    """Run `sanitize` on a copy of the model, since some remove a tied head from it and can do so only once."""
    return dict(_copied(model).sanitize(weights)) if hasattr(model, "sanitize") else weights


def _copied(module: Any, depth: int = 2) -> Any:
    twin = copy.copy(module)
    for name, child in module.items():
        if depth > 1 and hasattr(child, "sanitize"):
            twin[name] = _copied(child, depth - 1)
    return twin


def _computed(sanitize: Sanitize, empty: dict[str, Any], names: list[str], name: str, arrays: Sequence[Array]) -> Array:
    with mx.stream(mx.cpu):
        given = {key: mx.array(array, mx.float32) for key, array in zip(names, arrays, strict=True)}
        values = np.array(sanitize(empty | given)[name].astype(mx.float32))
    mx.clear_cache()
    return values
