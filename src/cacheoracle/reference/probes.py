"""Record what goes into and comes out of each module of each layer, in order of execution."""

import math
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from cacheoracle.reference.backend import is_array
from cacheoracle.reference.cache_writes import CacheWrites
from cacheoracle.reference.calls import Call, Listener, is_float
from cacheoracle.reference.entries import backend_in
from cacheoracle.reference.logical import DeviceArray
from cacheoracle.tensors.dump import Tensor

ATTENTION = re.compile("attn$|attention$|attn\\.(?!norm)|attention\\.|indexer")


@dataclass(eq=False)
class _Probe:
    layer: str  # "layers.3"
    site: str  # "layers.3.self_attn.rope"
    number: int  # which call of that site
    part: str  # "" for the output, or ".input"
    tensor: Tensor
    mark: Any


@dataclass(eq=False)
class Frame:
    call: Call
    layer: str
    site: str
    number: int
    selection: Any  # the latest one before the call


@dataclass(eq=False)
class Probes(Listener, ABC):
    """Each probe is evaluated and hashed when it is met. Its bytes are kept if `keep` accepts its layer's name."""

    layers: Mapping[str, Any]
    cache: Sequence[Any] = ()
    keep: Callable[[str], bool] = lambda layer: False
    mark: Callable[[DeviceArray], Any] = lambda array: None
    every_input: bool = False  # also one that an earlier probe holds; nothing is then hashed
    count: int = 0
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._paths: dict[int, dict[str, str]] = {}  # one module may serve several layers
        for name, layer in self.layers.items():
            for path, module in layer.named_modules():
                self._paths.setdefault(id(module), {}).setdefault(name, path)
        self._stack: list[Frame] = []
        self._found: list[_Probe] = []
        self._call_counts: Counter[str] = Counter()
        self._seen: dict[int, tuple[DeviceArray, str | None]] = {}
        self.writes = CacheWrites(self.cache)
        self._rows: tuple[int, ...] = ()
        self._selection: Any = None  # the latest top-k selection, as the back end describes it
        self._router: Call | None = None
        self._paused = False

    @property
    def site(self) -> str:
        """Return the name of the module that is running."""
        return self._stack[-1].site if self._stack else ""

    def take(self, cached: Sequence[Tensor] = ()) -> list[tuple[Tensor, Any]]:
        """Return the probes since the last call, with their marks. Each of `cached` goes where it was written."""
        placed: list[tuple[float, Tensor, Any]] = []
        names = {tensor.name for tensor in cached}
        for at, probe in enumerate(self._found):
            name = probe.site + (f".{probe.number}" if self._call_counts[probe.site] > 1 else "") + probe.part
            while name in names:
                name += ".module"
            names.add(name)
            placed.append((at, replace(probe.tensor, name=name), probe.mark))
        ends = {probe.layer: at for at, probe in enumerate(self._found)}
        first_of_head = next((at for at, probe in enumerate(self._found) if probe.layer.startswith("mtp.")), None)
        for tensor in cached:
            entry = self.writes.entry_of(tensor.name)
            layer = next((name for name in ends if tensor.name.startswith(f"{name}.")), "")
            outside = None if tensor.name.startswith("mtp.") else first_of_head
            places = self.writes.moments.get(entry), ends.get(layer), outside, len(self._found)
            placed.append((next(at for at in places if at is not None) - 0.5, tensor, None))
        self._found, self._call_counts = [], Counter()
        self.writes.restart()
        return [(tensor, mark) for _, tensor, mark in sorted(placed, key=lambda each: each[0])]

    def on_module(self, call: Call) -> Any:
        paths, parent = self._paths.get(id(call.target)), self._stack[-1] if self._stack else None
        if self._paused or paths is None or (parent and parent.call.target is call.target):
            return call()
        layer = parent.layer if parent and parent.layer in paths else next(iter(paths))
        if parent is None and call.arrays:
            self._rows, self._seen = tuple(call.arrays[0].shape[:2]), {}
            self.writes.layer_begins(layer, call, len(self._found))
        site = f"{layer}.{paths[layer]}".removesuffix(".")
        return self._run_module(call, layer, site)

    def _probed(self, call: Call, layer: str, site: str) -> Any:
        frame, is_layer = self._frame(call, layer, site), site == layer
        if call.arrays and is_float(call.arrays[0]):
            self._record(frame, ".input", call.arrays[0], only_if_new=not self.every_input)
        self._stack.append(frame)
        try:
            result = call()
        finally:
            self._stack.pop()
        outputs = list(filter(is_array, result if isinstance(result, tuple | list) else [result]))
        if not is_layer and not all(map(is_float, outputs)):
            self._router = call  # its indices and their weights are in no fixed order
            return result
        self._module_ended(frame, outputs)
        if is_layer:
            self.writes.look_at_all(layer, len(self._found))
        for at, output in enumerate(filter(is_float, outputs)):
            self._record(frame, f".output{at}" if at else ".output" if is_layer else "", output)
        if is_layer:
            self._selection = self._router = None
        return result

    @abstractmethod
    def _run_module(self, call: Call, layer: str, site: str) -> Any:
        """Make the call through `_probed`, or, for a router's experts, record the route."""

    def _module_ended(self, frame: Frame, outputs: list[DeviceArray]) -> None:
        """This is called before the outputs of a module are recorded."""

    def _has_values(self, array: DeviceArray) -> bool:
        return True

    def _frame(self, call: Call, layer: str, site: str) -> Frame:
        self._call_counts[site] += 1
        return Frame(call, layer, site, self._call_counts[site] - 1, self._selection)

    def _note_unread_scores(self) -> None:
        if (note := "The scores of this model's router could not be read, only its choice.") not in self.notes:
            self.notes.append(note)

    def _by_position(self, array: DeviceArray) -> DeviceArray:
        fits = len(self._rows) == 2 and math.prod(array.shape) == self._rows[0] * self._rows[1] * array.shape[-1]
        return array.reshape(*self._rows, -1) if fits else array

    def _record(
        self, frame: Frame, part: str, array: DeviceArray, only_if_new: bool = False, last_axis: str = "dim"
    ) -> None:
        if not self._has_values(array):
            return
        bits, dtype = backend_in(array).to_bits(array, True)
        tensor = Tensor.of(frame.site, bits, dtype, axes=_axes(bits.shape, self._rows, frame.site, last_axis))
        tensor = tensor if self.every_input else tensor.measured()
        known = self._seen.get(id(array))
        if only_if_new and known and known[1] == tensor.raw:  # the hash too, because `h += r` keeps the object
            return
        self._seen[id(array)] = array, tensor.raw
        self.writes.probe_fires(frame.layer, len(self._found))
        kept = tensor if self.keep(frame.layer) else replace(tensor, source=None)
        self._found.append(_Probe(frame.layer, frame.site, frame.number, part, kept, self.mark(array)))
        self.count += 1

    @contextmanager
    def _pausing(self) -> Iterator[None]:
        self._paused = True
        try:
            yield
        finally:
            self._paused = False


def _axes(shape: tuple[int, ...], rows: tuple[int, ...], site: str, last: str) -> tuple[str, ...]:
    by_head = len(shape) == 4 and (shape[0], shape[2]) == rows
    if by_head and (shape[:2] != rows or re.search("(rope|rotary_emb|sdpa)$", site)):
        return "batch", "head", "position", last
    if shape[:2] == rows and len(shape) in (3, 4):
        return "batch", "position", *["head" if ATTENTION.search(site) else "slot"] * (len(shape) - 3), last
    return tuple(f"axis{axis}" for axis in range(len(shape)))
