"""Probes: what goes into and comes out of each module of each layer, in order of execution."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import mlx.core as mx

from cacheoracle.reference.mlx.arrays import MxArray, to_bits
from cacheoracle.reference.mlx.entries import arrays_in, leaves
from cacheoracle.reference.mlx.patching import uncompiled
from cacheoracle.reference.mlx.tracing.calls import Call, around_function, around_modules, is_float, layers_of
from cacheoracle.reference.mlx.tracing.routing import Selection, choice_given_to, in_expert_order
from cacheoracle.tensors.dump import Tensor

# The fused operations that a module may call directly, between its children.
_FUNCTIONS = {
    "scaled_dot_product_attention": "sdpa",
    "rope": "rope",
    "rms_norm": "rms_norm",
    "layer_norm": "layer_norm",
}
_ATTENTION = re.compile("attn$|attention$|attn\\.(?!norm)|attention\\.|indexer")


@dataclass(eq=False)
class Probe:
    layer: str  # "layers.3"
    site: str  # "layers.3.self_attn.rope"
    turn: int  # which call of that site
    part: str  # "" for the output, or ".input"
    tensor: Tensor
    mark: Any


@dataclass(eq=False)
class _Frame:
    call: Call
    layer: str
    site: str
    turn: int


@dataclass(eq=False)
class Probes:
    """Each probe is evaluated and hashed when it is met. Its bytes are kept if `keep` accepts its layer's name."""

    layers: Mapping[str, Any]
    cache: Sequence[Any] = ()
    keep: Callable[[str], bool] = lambda layer: False
    mark: Callable[[MxArray], Any] = lambda array: None
    count: int = 0
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._paths: dict[int, dict[str, str]] = {}  # one module may serve several layers
        for name, layer in self.layers.items():
            for path, module in layer.named_modules():
                self._paths.setdefault(id(module), {}).setdefault(name, path)
        self._stack: list[_Frame] = []
        self._found: list[Probe] = []
        self._turns: Counter[str] = Counter()
        self._seen: dict[int, tuple[MxArray, str | None]] = {}
        self._writes: dict[str, tuple[list[Any], int | None]] = {}
        self._rows: tuple[int, ...] = ()
        self._selection: Selection | None = None
        self._router: Call | None = None
        self._quiet = False

    @property
    def site(self) -> str:
        """The module that is running."""
        return self._stack[-1].site if self._stack else ""

    def take(self, cached: Sequence[Tensor] = ()) -> list[tuple[Tensor, Any]]:
        """The probes since the last call, with their marks. Each of `cached` stands where its layer wrote it."""
        placed: list[tuple[float, Tensor, Any]] = []
        names = {tensor.name for tensor in cached}
        for at, probe in enumerate(self._found):
            name = probe.site + f".{probe.turn}" * (self._turns[probe.site] > 1) + probe.part
            while name in names:
                name += ".module"
            names.add(name)
            placed.append((at, replace(probe.tensor, name=name), probe.mark))
        ends = {probe.layer: at for at, probe in enumerate(self._found)}
        first_of_head = next((at for at, probe in enumerate(self._found) if probe.layer.startswith("mtp.")), None)
        for tensor in cached:
            layer = next((name for name in ends if tensor.name.startswith(f"{name}.")), "")
            outside = None if tensor.name.startswith("mtp.") else first_of_head
            places = self._writes.get(layer, ((), None))[1], ends.get(layer), outside, len(self._found)
            placed.append((next(at for at in places if at is not None) - 0.5, tensor, None))
        self._found, self._turns, self._writes = [], Counter(), {}
        return [(tensor, mark) for _, tensor, mark in sorted(placed, key=lambda each: each[0])]

    def on_module(self, call: Call) -> Any:
        paths, parent = self._paths.get(id(call.target)), self._stack[-1] if self._stack else None
        if self._quiet or paths is None or (parent and parent.call.target is call.target):
            return call()
        layer = parent.layer if parent and parent.layer in paths else next(iter(paths))
        if parent is None and call.arrays:
            self._rows, self._seen = tuple(call.arrays[0].shape[:2]), {}
            self._writes.setdefault(layer, (self._cache_state(layer), None))
        site = f"{layer}.{paths[layer]}".removesuffix(".")
        chosen = choice_given_to(call) if site != layer else None
        if chosen is None:
            return self._probed(call, layer, site)
        self._record_route(layer, chosen)
        with self._quietly():  # inside, the tokens may be sorted by expert, in a layout that no other engine shares
            result = call()
        if isinstance(result, mx.array):
            self._record(self._frame(call, layer, site), "", in_expert_order(result, chosen))
        return result

    def on_function(self, name: str, call: Call) -> Any:
        if self._quiet or not self._stack:
            return call()
        parent = self._stack[-1]
        wraps_it = name != "sdpa" and len(parent.call.target.modules()) == 1
        return call() if wraps_it else self._probed(call, parent.layer, f"{parent.site}.{name}")

    def on_selection(self, call: Call) -> MxArray:
        order = call()
        if self._stack and not _ATTENTION.search(self.site):
            self._selection = Selection.of(call, order) or self._selection
        return order

    def _probed(self, call: Call, layer: str, site: str) -> Any:
        frame, is_layer = self._frame(call, layer, site), site == layer
        if call.arrays and is_float(call.arrays[0]):
            self._record(frame, ".input", call.arrays[0], only_if_new=True)
        earlier = self._selection
        self._stack.append(frame)
        try:
            result = call()
        finally:
            self._stack.pop()
        outputs = [
            each for each in (result if isinstance(result, tuple | list) else [result]) if isinstance(each, mx.array)
        ]
        if not is_layer and not all(map(is_float, outputs)):
            self._router = call  # its indices and their weights are in no fixed order
            return result
        keeps_shape = [each.shape for each in outputs[:1]] == [each.shape for each in call.arrays[:1]]
        if self._selection and self._selection is not earlier and keeps_shape:
            self._record_route(layer, self._selection.chosen)  # a block that calls its experts one by one
        for at, output in enumerate(filter(is_float, outputs)):
            self._record(frame, f".output{at}" if at else ".output" * is_layer, output)
        if is_layer:
            self._selection = self._router = None
        return result

    def _frame(self, call: Call, layer: str, site: str) -> _Frame:
        self._turns[site] += 1
        return _Frame(call, layer, site, self._turns[site] - 1)

    def _record_route(self, layer: str, chosen: MxArray) -> None:
        if not _has_values(chosen):
            self._selection = None
            return
        if self._selection is None or not _has_values(self._selection.order):
            self._replay_router()
        scores = (
            self._selection.scores_behind(chosen) if self._selection and _has_values(self._selection.order) else None
        )
        frame = self._frame(self._stack[-1].call if self._stack else _NO_CALL, layer, f"{layer}.router")
        if scores is not None:
            self._record(frame, ".scores", self._by_position(scores), last_axis="expert")
        elif (note := "The scores of this model's router could not be read, only its choice.") not in self.notes:
            self.notes.append(note)
        experts = mx.sort(chosen, axis=-1).astype(mx.int32)
        self._record(frame, ".experts", self._by_position(experts), last_axis="choice")
        self._selection = self._router = None

    def _replay_router(self) -> None:
        """A compiled router hides its scores. It runs once more, uncompiled, and that result is not used."""
        block = self._stack[-1] if self._stack and self.site != self._stack[-1].layer else None
        if router := self._router or (block and block.call):
            with self._quietly(), uncompiled():
                router()

    def _by_position(self, array: MxArray) -> MxArray:
        fits = len(self._rows) == 2 and array.size == self._rows[0] * self._rows[1] * array.shape[-1]
        return array.reshape(*self._rows, -1) if fits else array

    def _record(
        self, frame: _Frame, part: str, array: MxArray, only_if_new: bool = False, last_axis: str = "dim"
    ) -> None:
        if not _has_values(array):
            return
        bits, dtype = to_bits(array)
        tensor = Tensor.of(
            frame.site, bits, dtype, axes=_axes(bits.shape, self._rows, frame.site, last_axis)
        ).measured()
        known = self._seen.get(id(array))
        if only_if_new and known and known[1] == tensor.raw:  # the hash too, because `h += r` keeps the object
            return
        self._seen[id(array)] = array, tensor.raw
        state = self._cache_state(frame.layer)
        if state != self._writes.get(frame.layer, (state,))[0]:
            self._writes[frame.layer] = state, len(self._found)
        kept = tensor if self.keep(frame.layer) else replace(tensor, source=None)
        self._found.append(Probe(frame.layer, frame.site, frame.turn, part, kept, self.mark(array)))
        self.count += 1

    def _cache_state(self, layer: str) -> list[Any]:
        """It changes when the layer writes to its cache, in place or not."""
        entries = [entry for name, entry in leaves(self.cache) if f"{name}.".startswith(f"{layer}.")]
        offsets = [offset for entry in entries if type(offset := getattr(entry, "offset", None)) is int]
        return [*offsets, *map(id, arrays_in(entries))]

    @contextmanager
    def _quietly(self) -> Iterator[None]:
        self._quiet = True
        try:
            yield
        finally:
            self._quiet = False


_NO_CALL = Call(None, lambda: None, (), {})


@contextmanager
def probing(
    model: Any, cache: Sequence[Any] = (), layers: Mapping[str, Any] | None = None, **options: Any
) -> Iterator[Probes]:
    """Probes every forward of `model` that runs inside. `options` are those of Probes."""
    probes = Probes(layers_of(model) if layers is None else layers, cache, **options)
    with ExitStack() as stack:
        modules = [module for layer in probes.layers.values() for module in layer.modules()]
        stack.enter_context(around_modules(modules, probes.on_module))
        stack.enter_context(around_function(mx, "argpartition", probes.on_selection))
        for function, name in _FUNCTIONS.items():
            stack.enter_context(around_function(mx.fast, function, partial(probes.on_function, name)))
        yield probes


def _has_values(array: MxArray) -> bool:
    """While `mx.compile` traces a function, its arrays are only placeholders."""
    try:
        mx.eval(array)
    except (ValueError, RuntimeError) as error:
        if not str(error).startswith("[eval]"):
            raise
        return False
    return True


def _axes(shape: tuple[int, ...], rows: tuple[int, ...], site: str, last: str) -> tuple[str, ...]:
    by_head = len(shape) == 4 and (shape[0], shape[2]) == rows
    if by_head and (shape[:2] != rows or re.search("(rope|rotary_emb|sdpa)$", site)):
        return "batch", "head", "position", last
    if shape[:2] == rows and len(shape) in (3, 4):
        return "batch", "position", *["head" if _ATTENTION.search(site) else "slot"] * (len(shape) - 3), last
    return tuple(f"axis{axis}" for axis in range(len(shape)))
