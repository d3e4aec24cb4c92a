"""A prefill on the framework's own kernels, for comparing bits. It can record the residual stream and stop early."""

from collections.abc import Sequence
from contextlib import ExitStack, nullcontext, suppress
from typing import Any

from cacheoracle.pin.policies import RAW
from cacheoracle.reference.calls import Call, around_modules
from cacheoracle.reference.editing.adapter import Adapter, Change
from cacheoracle.reference.editing.forward import Stopped, first_array
from cacheoracle.reference.editing.structure import Structure
from cacheoracle.reference.logical import DeviceArray, Part
from cacheoracle.tensors.dtypes import DType
from cacheoracle.tensors.dump import Dump
from cacheoracle.tensors.names import STAGES
from cacheoracle.tensors.positions import Positions

_ROWS = ("batch", "position", "dim")


def exact_prefill(
    adapter: Adapter,
    tokens: Sequence[int],
    dtype: DType,
    steps: Sequence[int],
    rows: int = 1,
    inputs: bool = False,
    changes: Sequence[Change] = (),
    layers: int | None = None,
) -> Dump:
    """Return the cache after forwards of these lengths, with the last `rows` rows of the logits and the hidden state.

    The weights are cast one layer at a time. With `inputs`, the dump holds each layer's input too. With `layers`,
    each forward stops after that many, and the dump holds only what they wrote.
    """
    reference, structure = adapter.reference, Structure.of(adapter)
    as_stored = reference.provenance.get("dtype") == dtype.name
    pieces: dict[str, list[DeviceArray]] = {}
    calls = 0

    def run_layer(call: Call) -> Any:
        nonlocal calls
        if id(call.target) not in structure.layer_numbers:
            return call()
        if calls == layers:
            raise Stopped
        if inputs:
            pieces.setdefault(f"layers.{calls}.input", []).append(adapter.keep(call.arrays[0]))
        calls += 1
        with casting(structure.modules[structure.layer_numbers[id(call.target)]]):
            result = call()
            if not as_stored:
                reference.backend.evaluate([first_array(result)])
        return result

    def casting(modules: list[Any]) -> Any:
        return nullcontext() if as_stored else adapter.casting(modules, dtype, None)

    cache, start = reference.make_cache(), 0
    with ExitStack() as stack:
        for change in changes:
            stack.enter_context(change())
        stack.enter_context(adapter.any_dtype())
        stack.enter_context(around_modules(reference.runtime.layers, run_layer))
        outside = structure.modules[None]
        for length in steps:
            calls = 0
            with casting(outside), suppress(Stopped):
                output = reference.forward(tokens[start : start + length], cache, every_row=rows > 1)
                if not calls and not as_stored:  # the model calls the parts of its layers itself
                    with casting(Structure.of(adapter, flat=True).modules[None]):
                        cache = reference.make_cache()
                        output = reference.forward(tokens[: start + length], cache, every_row=rows > 1)
                for name, array in (("logits", output.logits), ("hidden", output.hidden)):
                    if array is not None and start + length > len(tokens) - rows:
                        pieces.setdefault(name, []).append(array)
            start += length

    taken = reference.capture(cache, STAGES[0], None, RAW, final=True)
    for name, arrays in pieces.items():
        joined = reference.backend.join_rows(arrays) if arrays[0].ndim == 3 else arrays[-1]
        if name in ("logits", "hidden"):
            taken.add(name, Part(joined[:, -rows:], positions=Positions.starting_at(len(tokens) - rows)))
        else:
            taken.add(name, Part(joined, _ROWS if joined.ndim == 3 else None))
    dump = reference.dump([taken])
    dump.provenance["dtype"] = dtype.name
    return dump
