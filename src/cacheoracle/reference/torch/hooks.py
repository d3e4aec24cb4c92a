"""The hooks through which a `Listener` sees a transformers model. RoPE and attention are functions in its files."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from cacheoracle.reference.calls import Call, Listener, around_function, around_modules

_ROPE_FUNCTIONS = ("apply_rotary_pos_emb", "apply_rotary_pos_emb_interleave", "apply_rotary_emb")


@contextmanager
def listening(listener: Listener, modules: Sequence[Any]) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(around_modules(modules, listener.on_module))
        stack.enter_context(around_rope(modules, partial(listener.on_function, "rope")))
        stack.enter_context(around_attention(modules, partial(listener.on_function, "sdpa")))
        for owner in (torch, torch.Tensor):
            stack.enter_context(around_function(owner, "topk", partial(listener.on_function, "select")))
        yield


@contextmanager
def around_rope(modules: Iterable[Any], handle: Callable[[Call], Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for source in _sources(modules):
            for name in filter(partial(hasattr, source), _ROPE_FUNCTIONS):
                stack.enter_context(around_function(source, name, handle))
        yield


@contextmanager
def around_attention(modules: Iterable[Any], handle: Callable[[Call], Any]) -> Iterator[None]:
    """A layer looks its attention function up by name in each forward, so the lookup is patched."""

    def on_lookup(lookup: Call) -> Callable[..., Any]:
        function = lookup()
        return lambda *arguments, **options: handle(Call(function, function, arguments, options))

    found = (getattr(source, "ALL_ATTENTION_FUNCTIONS", None) for source in _sources(modules))
    with ExitStack() as stack:
        for table in {id(table): table for table in found if table}.values():
            stack.enter_context(around_function(table, "get_interface", on_lookup))
        yield


def _sources(modules: Iterable[Any]) -> set[Any]:
    return {sys.modules.get(kind.__module__) for kind in set(map(type, modules))}
