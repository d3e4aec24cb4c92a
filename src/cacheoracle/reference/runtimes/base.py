"""A runtime loads and runs the model. Only `make_cache` and `forward` have no default."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

from cacheoracle.errors import CacheOracleError
from cacheoracle.reference.backend import load_backend
from cacheoracle.reference.entries import leaves, snapshot_entry
from cacheoracle.reference.logical import DeviceArray
from cacheoracle.reference.saving import load_cache, save_cache


class Runtime(ABC):
    name = "custom"
    model: Any = None  # the nn.Module
    config: Mapping[str, Any] = MappingProxyType({})
    notes: Sequence[str] = ()  # what a reader of its dumps should know
    facts: Mapping[str, Any] = MappingProxyType({})  # what it chose itself, for the provenance
    phase = "prefill"  # set before each forward to "prefill", "verify" or "decode", for runtimes that route by it

    @abstractmethod
    def make_cache(self) -> list[Any]:
        """Return an empty cache, with one entry for each layer."""

    @abstractmethod
    def forward(self, ids: DeviceArray, cache: list[Any]) -> tuple[DeviceArray, DeviceArray | None]:
        """Return the logits and the final hidden state of every row of `ids`, which is [batch, position]."""

    def tokenize(self, text: str, further: bool = False) -> list[int]:
        """Return the ids of a prompt, or of a `further` turn that follows a reply."""
        raise CacheOracleError("This runtime has no `tokenize`, so it cannot take text. Pass --tokens.")

    def trim(self, cache: list[Any], count: int) -> bool:
        """Drop the last rows of every entry. If some entry cannot, change nothing and return False."""
        entries = [entry for _, entry in leaves(cache)]
        if not all(map(can_trim, entries)):
            return False
        for entry in entries:
            entry.trim(count)
        return True

    def snapshot(self, entry: Any, policy: str) -> Any:
        """Return whatever `restore` needs to bring this entry back."""
        return snapshot_entry(entry, policy)

    def restore(self, banked: Any, fresh: Any, clone: bool) -> Any:
        """Return an entry with the banked state. `fresh` is an empty one of the same layer, which may be filled."""
        return snapshot_entry(banked, "deep" if clone else "lazy")  # a cache writes into the objects that it holds

    def save(self, cache: list[Any], path: Path) -> None:
        save_cache(cache, path)

    def load(self, path: Path, fresh: list[Any]) -> list[Any]:
        """Return the cache that `save` wrote in another process. `fresh` is an empty one, which may be filled."""
        return load_cache(path, fresh, load_backend("mlx"))

    @property
    def layers(self) -> Sequence[Any]:
        return list(getattr(self.model, "layers", ()))

    @property
    def named_layers(self) -> dict[str, Any]:
        """Return the decoder layers by their names in a dump: the trunk's, then an MTP head's."""
        head = getattr(getattr(self.model, "language_model", self.model), "mtp", None)
        stacks = ("layers", self.layers), ("mtp.layers", getattr(head, "layers", ()))
        return {f"{name}.{at}": layer for name, stack in stacks for at, layer in enumerate(stack) if layer is not None}


def can_trim(entry: Any) -> bool:
    # A ConcatenateKVCache says that it can, but keeps the rows and attends to them in the next forward.
    return hasattr(entry, "is_trimmable") and entry.is_trimmable() and type(entry).__name__ != "ConcatenateKVCache"
