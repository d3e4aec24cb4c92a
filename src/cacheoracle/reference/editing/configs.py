"""Copies of a model's config with some keys changed, and the attributes that follow from them."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

Setting = tuple[Any, str, Any]  # an object, the name of an attribute, and its value


def changed_config(config: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy with these changes. A key such as `text_config.rope_theta` is a path, and None removes it."""
    changed = copy.deepcopy(dict(config))
    for path, value in changes.items():
        *parents, key = path.split(".")
        table = changed
        for parent in parents:
            table = table[parent]
        if value is None:
            table.pop(key, None)
        else:
            table[key] = value
    return changed


@contextmanager
def with_attributes(settings: Sequence[Setting]) -> Iterator[None]:
    """Set these attributes for a while."""
    old = [(owner, key, getattr(owner, key, None)) for owner, key, _ in settings]
    try:
        for setting in settings:
            setattr(*setting)
        yield
    finally:
        for setting in old:
            setattr(*setting)
