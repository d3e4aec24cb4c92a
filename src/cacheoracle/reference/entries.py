"""A cache is a list of entries, one a layer. These functions name, walk and copy them."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from cacheoracle.reference.backend import Backend, framework_of, is_array, load_backend
from cacheoracle.reference.logical import DeviceArray

_CACHE_MEMBERS = ("state", "reorder_cache")  # every cache class of mlx-lm has the first, and of transformers the second


class NamedCache(list[Any]):
    """This cache has entries that are not layers of the trunk. `names` names each, as in `mtp.layers.0`."""

    def __init__(self, entries: Iterable[Any], names: Sequence[str]) -> None:
        super().__init__(entries)
        self.names = names


def leaves(cache: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """Yield each entry with its name. The members of a CacheList are `layers.3.0`, `layers.3.1` and so on."""

    def walk(name: str, entry: Any) -> Iterator[tuple[str, Any]]:
        if (members := _members(entry)) is not None:
            for number, member in enumerate(members):
                yield from walk(f"{name}.{number}", member)
        elif entry is not None:
            yield name, entry

    for name, entry in zip(_names(cache), cache, strict=True):
        yield from walk(name, entry)


def map_leaves(cache: Sequence[Any], change: Callable[[str, Any], Any]) -> NamedCache:
    def walk(name: str, entry: Any) -> Any:
        if (members := _members(entry)) is None:
            return None if entry is None else change(name, entry)
        changed = [walk(f"{name}.{number}", member) for number, member in enumerate(members)]
        if isinstance(entry, list | tuple):
            return type(entry)(changed)
        holder = copy.copy(entry)
        holder.caches = tuple(changed)
        return holder

    names = _names(cache)
    return NamedCache(map(walk, names, cache), names)


def copy_entry(entry: Any, change: Callable[[DeviceArray], DeviceArray]) -> Any:
    """Return a copy of the entry, with `change` applied to each array.

    It goes by attributes, because `state` loses facts: in mlx-lm 0.31 it turns a false `rotated` flag true.
    """
    if is_array(entry):
        return change(entry)
    if type(entry) in (list, tuple):
        return type(entry)(copy_entry(item, change) for item in entry)
    if type(entry) is dict:
        return {key: copy_entry(item, change) for key, item in entry.items()}
    if not is_cache_object(entry):
        return entry
    if hasattr(entry, "__deepcopy__"):  # it holds something, such as a lock, that only it knows how to copy
        twin = copy.deepcopy(entry)
    else:
        twin = object.__new__(type(entry))
        vars(twin).update(vars(entry))
    vars(twin).update({name: copy_entry(value, change) for name, value in vars(twin).items()})
    return twin


def snapshot_entry(entry: Any, policy: str) -> Any:
    return copy_entry(entry, lambda array: backend_in(array).snapshot(array, policy))


def fork(cache: Sequence[Any]) -> NamedCache:
    """Return a second cache with the same bits. A write to either one leaves the other as it is."""
    return map_leaves(cache, lambda _, entry: snapshot_entry(entry, "lazy"))


def backend_in(value: Any) -> Backend:
    """Return the back end of the arrays in a cache or an entry. One that shows no array is taken for MLX's."""
    return load_backend(framework_of(next(arrays_in(value), None)) or "mlx")


def is_cache_object(value: Any) -> bool:
    """Say whether this is a cache object, and not a function or a helper that a cache refers to."""
    return (
        hasattr(value, "__dict__")
        and not callable(value)
        and any(hasattr(type(value), name) for name in _CACHE_MEMBERS)
    )


def arrays_in(value: Any) -> Iterator[DeviceArray]:
    if is_array(value):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from arrays_in(item)
    elif isinstance(value, dict) or is_cache_object(value):
        yield from arrays_in(list((value if isinstance(value, dict) else vars(value)).values()))


def _names(cache: Sequence[Any]) -> Sequence[str]:
    return cache.names if isinstance(cache, NamedCache) else [f"layers.{layer}" for layer in range(len(cache))]


def _members(entry: Any) -> Sequence[Any] | None:
    members = entry if isinstance(entry, list | tuple) else getattr(entry, "caches", None)
    return members if isinstance(members, list | tuple) else None
