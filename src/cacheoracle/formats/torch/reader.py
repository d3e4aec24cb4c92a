"""Finds the tensors in a file of `torch.save`. Each is named by its keys, indices and attributes, joined with dots."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from cacheoracle.errors import CacheOracleError
from cacheoracle.formats.archive import Archive
from cacheoracle.formats.limits import MOST_HEADER_BYTES
from cacheoracle.formats.readers import FileOptions, is_ignored
from cacheoracle.formats.torch.sglang import named_by_file
from cacheoracle.formats.torch.storage import Storages, is_array
from cacheoracle.formats.torch.unpickling import PickledObject, read_pickle
from cacheoracle.tensors.dump import Dump, Tensor
from cacheoracle.tensors.names import KV_AXES, ROLES
from cacheoracle.tensors.positions import Positions
from cacheoracle.tensors.sources import TensorFile
from cacheoracle.tensors.views import Rows

_MOST_DEPTH = 32
_CACHE_NAME = re.compile("cache|kv|past|present", re.IGNORECASE)


def read_torch(path: Path, options: FileOptions) -> Dump:
    file = TensorFile(path)
    if file.read(0, min(file.size, 1)).tobytes() == b"\x80":
        raise CacheOracleError(
            f"{path} is a bare pickle, which is never loaded. Save it with torch.save of PyTorch 1.6 or later, or "
            "leave it out with --ignore."
        )
    archive = Archive(path)
    member = next((each for each in archive.members if re.fullmatch("[^/]*/data.pkl", each.filename)), None)
    if member is None or member.file_size > MOST_HEADER_BYTES:
        raise CacheOracleError(
            f"{path} has no data.pkl of at most {MOST_HEADER_BYTES:,} bytes, as torch.save writes. Save it again."
        )
    with archive.open(member) as stream:
        root = read_pickle(stream.read())
    finder = _Finder(path, Storages(archive, member.filename.removesuffix("data.pkl")), options, member.file_size)
    finder.visit("", root, ())
    return Dump(
        str(path),
        named_by_file(path, [tensor.with_hints(own_window=True, short_window=True) for tensor in finder.tensors]),
    )


class _Finder:
    def __init__(self, path: Path, storages: Storages, options: FileOptions, size: int) -> None:
        self.path, self.storages, self.options = path, storages, options
        self.tensors: list[Tensor] = []
        self.visits_left = 4 * size  # a small pickle can name one list many times over

    def visit(self, name: str, node: object, parents: tuple[PickledObject, ...]) -> None:
        self.visits_left -= 1
        if self.visits_left < 0 or len(parents) > _MOST_DEPTH:
            raise CacheOracleError(f"{self.path} nests too many objects. Save only the tensors, in a dict.")
        if not isinstance(node, PickledObject) or node in parents or (name and is_ignored(self.options.ignore, name)):
            return
        if is_array(node):
            self.tensors.append(self.storages.tensor(name, node))
            return
        children, first = _children(node), len(self.tensors)
        if self._is_legacy_cache(name, node):
            pairs = (zip(ROLES, pair.items[:2], strict=True) for pair in node.items)
            children = [(f"layers.{layer}.{role}", each) for layer, pair in enumerate(pairs) for role, each in pair]
        facts = dict(children) if node.maker.startswith("transformers.") and node.maker.endswith("Layer") else {}
        for key, child in children:
            if not (facts and key in ("cumulative_length", "cumulative_length_linear")):
                self.visit(f"{name}.{key:.200}" if name else key[:200], child, (*parents, node))
        if facts:
            self.tensors[first:] = [
                self._live_rows(tensor, facts).with_hints(engine="transformers") for tensor in self.tensors[first:]
            ]

    def _is_legacy_cache(self, name: str, node: PickledObject) -> bool:
        """transformers' older cache is a tuple with (keys, values) for each layer."""
        if not node.items or (name and not _CACHE_NAME.search(name.rpartition(".")[2])):
            return False
        for pair in node.items:
            if not (
                isinstance(pair, PickledObject) and 2 <= len(pair.items) <= 3 and all(map(is_array, pair.items[:2]))
            ):
                return False
            keys, values, *rest = (self.storages.tensor(name, each).shape for each in filter(is_array, pair.items))
            if len(keys) != len(KV_AXES) or keys[:3] != values[:3] or any(rest):  # a third may give the window's size
                return False
        return True

    def _live_rows(self, tensor: Tensor, layer: dict[str, Any]) -> Tensor:
        """A layer of a transformers cache counts its tokens. A static one has more rows, and a sliding one fewer."""
        length: Any = layer.get("cumulative_length_int", layer.get("cumulative_length"))  # only the first is up to date
        window = layer.get("sliding_window", layer.get("max_cache_len") if "cumulative_length_int" in layer else None)
        if is_array(length) and (counter := self.storages.tensor("cumulative_length", length)).size == 1:
            length = None if counter.dtype.is_float else int(counter.values().item())
        if type(length) is not int or not 0 <= length < 1 << 40:
            return tensor
        if not tensor.name.endswith(ROLES) or len(tensor.shape) != len(KV_AXES):
            return tensor
        if length < tensor.shape[2]:
            tensor = tensor.viewed(Rows(tensor.data, 2, [(0, length)]))
        tensor = replace(tensor, axes=KV_AXES, positions=Positions.starting_at(length - tensor.shape[2]))
        return tensor.with_hints(window=window if type(window) is int and window > 0 else None)


def _children(node: PickledObject) -> list[tuple[str, Any]]:
    """Return a container's entries or items, or else an object's public attributes, or else its arguments."""
    if node.entries:
        return [(_key(key, index), value) for index, (key, value) in enumerate(node.entries)]
    if node.items:
        return [(str(index), item) for index, item in enumerate(node.items) if isinstance(item, PickledObject)]
    if isinstance(state := node.state, PickledObject):
        parts = [state] if state.entries else [part for part in state.items if isinstance(part, PickledObject)]
        attributes = [(key, value) for part in parts for key, value in part.entries if isinstance(key, str)]
        return [(key, value) for key, value in attributes if not key.startswith("_")]
    return [(str(index), argument) for index, argument in enumerate(node.arguments)]


def _key(key: object, index: int) -> str:
    """A key such as ("k", 3) is spelled as k.3. One that has no spelling goes by its place."""
    parts = key.items[:8] if isinstance(key, PickledObject) and key.items else [key]
    plain = all(isinstance(part, str) or (isinstance(part, int) and abs(part) < 1 << 63) for part in parts)
    return ".".join(map(str, parts)) if plain else str(index)
