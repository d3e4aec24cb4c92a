"""A prefill with probes, and the proof that they changed nothing."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from cacheoracle.errors import CacheOracleError
from cacheoracle.judge.result import Criteria, Result
from cacheoracle.judge.verdict import judge
from cacheoracle.pin.plan import steps_of
from cacheoracle.pin.policies import RAW
from cacheoracle.progress import progress
from cacheoracle.reference.executor import Executor
from cacheoracle.reference.session import Output, Reference
from cacheoracle.reference.stages import prefill
from cacheoracle.tensors.dump import Dump
from cacheoracle.tensors.names import STAGES, TensorKey
from cacheoracle.text import some


@dataclass(frozen=True)
class Trace:
    dump: Dump  # the probes with the cache among them, in order of execution
    observer: Result  # the probed run's cache and outputs against those of a run without probes
    repeats: bool = True  # false if two runs without probes differ as well

    @property
    def exit_status(self) -> int:
        return 0 if self.observer.passed else 1


def trace(reference: Reference, layers: Collection[int] = ()) -> Trace:
    """With `layers`, only those keep their bytes. With several forwards, each is a stage of its own."""
    probed = layers_to_probe(reference)
    plain = prefill(reference, layers)
    cache, tensors, state = reference.make_cache(), [], {}
    steps = steps_of(len(reference.tokens), reference.settings.prefill_step)
    with reference.backend.probing(probed, cache, keep=lambda name: not layers or _number(name) in layers) as probes:
        for number, output in enumerate(forwards(reference, cache, "Tracing"), 1):
            stage = STAGES[0] if len(steps) == 1 else f"forward-{number}"
            taken = reference.capture(cache, stage, output, RAW, _with_entries_of(layers, probes.writes.writers))
            tensors += [replace(tensor, stage=stage) for tensor, _ in probes.take(taken.tensors)]
            state[stage] = taken.state
    if not probes.count:
        raise CacheOracleError("No probe fired. Check that the runtime's forward calls the layers of its `model`.")

    unobserved = _bare(plain)
    observer = _compare(_bare(taken.dump()), unobserved)
    repeats = observer.passed or _compare(_bare(prefill(reference, layers)), unobserved).passed
    notes = [*plain.notes, *probes.notes]
    writers = probes.writes.writers.items()
    if moved := [f"{entry} is written by {layer}" for entry, layer in writers if _number(entry) != _number(layer)]:
        notes.append(f"The cache's entries are not numbered as the model's layers are: {some(moved)}.")
    if not observer.passed:
        blame = "Probing changed" if repeats else "The model does not repeat, and a run without probes had other"
        notes.append(f"{blame} bits of the cache or the logits, so these probes are not the reference's own.")
    provenance = plain.provenance | {"policy": str(RAW), "probing_changed_bits": not observer.passed}
    changes: dict[str, Any] = {"tensors": tensors, "state": state, "notes": notes, "provenance": provenance}
    return Trace(replace(plain, label="the trace", kind="trace", in_execution_order=True, **changes), observer, repeats)


def layers_to_probe(reference: Reference) -> dict[str, Any]:
    layers = reference.runtime.named_layers
    if not layers or not all(hasattr(layer, "named_modules") for layer in layers.values()):
        raise CacheOracleError(
            f"The runtime {reference.settings.runtime} shows no layers to probe. "
            "Give it a `model` that is an mlx.nn.Module with a list of `layers`."
        )
    return layers


def forwards(reference: Reference, cache: list[Any], label: str) -> Iterator[Output]:
    """Run the prefill, one forward at a time."""
    tokens, executor = reference.tokens, Executor(reference, cache)
    steps = steps_of(len(tokens), reference.settings.prefill_step)
    with progress(label, len(tokens) if steps[1:] else None) as advance:
        for length in steps:
            yield executor.forward("prefill", tokens[executor.position :][:length])
            advance(length)


def _number(name: str) -> int | None:
    return TensorKey.of(f"{name}.entry").layer


def _with_entries_of(layers: Collection[int], writers: Mapping[str, str]) -> set[int]:
    """Add the numbers of the cache entries that these layers wrote."""
    written = (_number(entry) for entry, layer in writers.items() if _number(layer) in layers)
    return {*layers, *(number for number in written if number is not None)}


def _bare(dump: Dump) -> Dump:
    """Return the dump's bits before any snapshot, under one stage."""
    tensors = [replace(tensor.before_snapshot(), stage=None, witness=None) for tensor in dump.tensors]
    return Dump(dump.label, tensors, "model", {None: next(iter(dump.state.values()), {})})


def _compare(probed: Dump, plain: Dump) -> Result:
    return judge(probed, plain, Criteria(complete=True, explain=False))
