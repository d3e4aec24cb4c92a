"""Where one element's bits come from. It needs no native dump."""

import difflib
from dataclasses import dataclass
from typing import Any

from cacheoracle.errors import CacheOracleError
from cacheoracle.experiments.trace.probes import forwards, layers_to_probe
from cacheoracle.reference.capture import live_arrays
from cacheoracle.reference.mlx.modules import parameters_of
from cacheoracle.reference.mlx.tracing.feeds import Index, element
from cacheoracle.reference.mlx.tracing.lineage import Step, Value, lineage
from cacheoracle.reference.mlx.tracing.tape import Node, NodeOutput, Tape
from cacheoracle.reference.session import Reference
from cacheoracle.reference.stages import prefill
from cacheoracle.tensors.dump import Tensor
from cacheoracle.tensors.names import TensorKey


@dataclass(frozen=True)
class Origin:
    tensor: str
    steps: list[Step]  # in order of execution; the last is the snapshot, if the policy takes one
    unobserved: Value  # the element in an ordinary run, before any snapshot

    @property
    def computed(self) -> Value:
        return next(step.value for step in reversed(self.steps) if step.operation != "snapshot")

    @property
    def stored(self) -> Value:
        return self.steps[-1].value

    @property
    def disturbed(self) -> bool:
        """Return whether watching the operations one by one gave the element other bits."""
        return self.computed != self.unobserved

    @property
    def source(self) -> Step | None:
        """Return the step at which the element's -0.0, NaN or infinity first appears, on its way into the dump."""
        special = self.stored.special or self.computed.special
        return next((step for step in reversed(self.steps) if step.first and step.value.special == special), None)

    @property
    def exit_status(self) -> int:
        return 1 if self.disturbed else 0


def origin(reference: Reference, name: str, index: Index) -> Origin:
    """`name` is a tensor of the cache, `logits`, `hidden`, or a probe of the last forward."""
    layer = TensorKey.of(name).layer
    plain = prefill(reference, [layer] if layer is not None and f"layers.{layer}" in layers_to_probe(reference) else [])
    dumped = next((tensor for tensor in plain.tensors if tensor.name == name), None)
    if dumped:
        before, stored = _read(dumped.before_snapshot(), index), _read(dumped, index)
    else:
        before = stored = _read(_probe(reference, name, [tensor.name for tensor in plain.tensors]), index)

    tape, start = _taped(reference, name, None)

    def node_at(number: int) -> Node:
        nonlocal tape
        if not tape.serves(number):
            expected = [node.name for node in tape.nodes]
            del tape  # so that two tapes are never in memory at once
            tape, _ = _taped(reference, name, number)
            if [node.name for node in tape.nodes] != expected:
                raise CacheOracleError("The model ran other operations the second time. Try a shorter prompt.")
        return tape.resolved(number)

    whole = (node_at(start.node).outputs or [])[0]
    steps = lineage(start, Value(index, *element(whole, index)), node_at)
    if dumped and dumped.witness:
        first = stored.special not in (None, before.special)
        steps.append(Step("snapshot", dumped.witness.policy, stored, [("operand", before)], first=first))
    return Origin(name, steps, before)


def _taped(reference: Reference, name: str, until: int | None) -> tuple[Tape, NodeOutput]:
    layers = layers_to_probe(reference)
    parameters = {
        f"{prefix}.{path}": array for prefix, layer in layers.items() for path, array in parameters_of(layer).items()
    }
    inside = set(map(id, parameters.values()))
    parameters |= {path: array for path, array in parameters_of(reference.model).items() if id(array) not in inside}
    tape, cache = Tape(parameters, until), reference.make_cache()
    with tape.running(), reference.backend.probing(layers, cache, mark=tape.place) as probes:
        tape.site = lambda: probes.site
        for output in forwards(reference, cache, "Following the element"):
            marks = {tensor.name: mark for tensor, mark in probes.take()}
            arrays: dict[str, Any] = {"logits": output.logits, "hidden": output.hidden}
        arrays |= live_arrays(cache)
        return tape, tape.place(arrays[name]) if name in arrays else marks[name]


def _probe(reference: Reference, name: str, cached: list[str]) -> Tensor:
    cache = reference.make_cache()
    with reference.backend.probing(
        layers_to_probe(reference), cache, keep=lambda layer: name.startswith(f"{layer}.")
    ) as probes:
        for _ in forwards(reference, cache, "Tracing"):
            found: dict[str, Tensor] = {tensor.name: tensor for tensor, _ in probes.take()}
    if name not in found:
        close = difflib.get_close_matches(name, [*cached, *found])
        hint = f"The closest are {', '.join(close)}." if close else "`cacheoracle trace` lists them."
        raise CacheOracleError(f"This model has no tensor or probe named {name}. {hint}")
    return found[name]


def _read(tensor: Tensor, index: Index) -> Value:
    if len(index) != len(tensor.shape) or not all(0 <= at < size for at, size in zip(index, tensor.shape, strict=True)):
        raise CacheOracleError(
            f"The index {list(index)} is not in {tensor.name}, which has the shape {list(tensor.shape)} "
            f"({', '.join(tensor.axis_names)}). Give one number for each axis, counted from 0."
        )
    return Value(index, int(tensor.bits()[index]), tensor.dtype)
