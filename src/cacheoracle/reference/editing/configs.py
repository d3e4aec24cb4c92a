"""Copies of a model's config with some keys changed."""

import copy
from collections.abc import Mapping
from typing import Any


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
