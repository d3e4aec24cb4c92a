"""Find out when each entry of a cache is written, and by which layer.

An entry's index is not always its layer's. A model may keep an entry for its embedding, or run its layers twice.
"""

from collections.abc import Sequence
from typing import Any

from cacheoracle.reference.calls import Call
from cacheoracle.reference.entries import arrays_in, leaves


class CacheWrites:
    """A moment is whatever its user orders events by, such as a count of the probes that came before."""

    def __init__(self, cache: Sequence[Any]) -> None:
        self._cache = cache
        self.writers: dict[str, str] = {}  # the layer that wrote each entry, if one did, by the entry's name
        self._watched: dict[str, Any] = {}
        self.restart()

    def restart(self) -> None:
        """Forget the moments, before the next forward."""
        self.moments: dict[str, Any] = {}  # of each entry's last write
        self._states = {name: _state(entry) for name, entry in leaves(self._cache)}

    def layer_begins(self, layer: str, call: Call, moment: int) -> None:
        """Watch the entries that the layer is given. If it gets the whole cache or none, watch those of its number."""
        entries = dict(leaves(self._cache))
        self._look(entries, moment, None)
        given = {id(entry) for _, entry in leaves([*call.arguments, *call.options.values()])}
        self._watched = {name: entry for name, entry in entries.items() if id(entry) in given}
        if len(self._watched) in (0, len(entries)):
            self._watched = {name: entry for name, entry in entries.items() if f"{name}.".startswith(f"{layer}.")}

    def probe_fires(self, layer: str, moment: int) -> None:
        self._look(self._watched, moment, layer)

    def look_at_all(self, layer: str | None, moment: Any) -> None:
        self._look(dict(leaves(self._cache)), moment, layer)

    def entry_of(self, tensor: str) -> str:
        return next((name for name in self._states if tensor.startswith(f"{name}.")), "")

    def _look(self, entries: dict[str, Any], moment: int, layer: str | None) -> None:
        for name, entry in entries.items():
            if (state := _state(entry)) != self._states.get(name):
                self._states[name], self.moments[name] = state, moment
                if layer:
                    self.writers[name] = layer


def _state(entry: Any) -> list[Any]:
    """Return a value that changes when the entry is written. PyTorch counts the writes in place in `_version`."""
    offset = getattr(entry, "offset", None)
    # Each array is kept, so that no new one gets its id. Equal ids mean one object, so no values are compared.
    arrays = [(id(array), getattr(array, "_version", None), array) for array in arrays_in(entry)]
    return [offset if type(offset) is int else None, *arrays]
