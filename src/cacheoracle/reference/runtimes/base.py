"""What the reference needs of a runtime. Only `make_cache` and `forward` have no default."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

from cacheoracle.errors import CacheOracleError
from cacheoracle.reference.mlx.arrays import MxArray, restore_array, snapshot_array
from cacheoracle.reference.mlx.entries import copy_entry, leaves
from cacheoracle.reference.mlx.saving import load_cache, save_cache


class Runtime(ABC):
    name = "custom"
    model: Any = None  # the nn.Module
    config: Mapping[str, Any] = MappingProxyType({})
    notes: Sequence[str] = ()  # what a reader of its dumps should know
    phase = "prefill"  # set before each forward to "prefill", "verify" or "decode", for runtimes that route by it

    @abstractmethod
    def make_cache(self) -> list[Any]:
        """An empty cache: one entry for each layer."""

    @abstractmethod
    def forward(self, ids: MxArray, cache: list[Any]) -> tuple[MxArray, MxArray | None]:
        """The logits and the final hidden state of every row of `ids`, which is [batch, position]."""

    def tokenize(self, text: str, further: bool = False) -> list[int]:
        """The ids of a prompt, or of a `further` turn that follows a reply."""
        raise CacheOracleError("This runtime has no `tokenize`, so it cannot take text. Pass --tokens.")

    def trim(self, cache: list[Any], count: int) -> bool:
        """Drop the last rows of every entry. False, with nothing changed, where some entry cannot."""
        entries = [entry for _, entry in leaves(cache)]
        if not all(map(can_trim, entries)):
            return False
        for entry in entries:
            entry.trim(count)
        return True

    def snapshot(self, entry: Any, policy: str) -> Any:
        """Whatever `restore` needs to bring this entry back."""
        return copy_entry(entry, lambda array: snapshot_array(array, policy))

    def restore(self, banked: Any, fresh: Any, clone: bool) -> Any:
        """An entry with the banked state. `fresh` is an empty one of the same layer, which may be filled."""
        return copy_entry(banked, lambda array: restore_array(array, clone))

    def save(self, cache: list[Any], path: Path) -> None:
        save_cache(cache, path)

    def load(self, path: Path, fresh: list[Any]) -> list[Any]:
        """The cache that `save` wrote, in another process. `fresh` is an empty one, which may be filled."""
        return load_cache(path, fresh)

    @property
    def layers(self) -> Sequence[Any]:
        return list(getattr(self.model, "layers", ()))

    @property
    def mtp_layers(self) -> Sequence[Any]:
        return []


def can_trim(entry: Any) -> bool:
    # A ConcatenateKVCache says that it can, but keeps the rows and attends to them in the next forward.
    return hasattr(entry, "is_trimmable") and entry.is_trimmable() and type(entry).__name__ != "ConcatenateKVCache"
