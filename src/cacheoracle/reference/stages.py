"""Take the reference through a cache's life, and capture it at each stage."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from cacheoracle.errors import CacheOracleError
from cacheoracle.pin.plan import Plan, Walk
from cacheoracle.pin.settings import Settings
from cacheoracle.progress import progress
from cacheoracle.reference.capture import Capture
from cacheoracle.reference.entries import leaves
from cacheoracle.reference.executor import Executor
from cacheoracle.reference.reopen import reopen
from cacheoracle.reference.session import Reference
from cacheoracle.tensors.dump import Dump
from cacheoracle.tensors.names import STAGES, TensorKey


def prefill(source: Settings | Reference, layers: Collection[int] = ()) -> Dump:
    """Prefill the prompt and hash every array. With `layers`, only those layers keep their bytes."""
    reference = _loaded(source)
    executor = Executor(reference, _checked_cache(reference, layers))
    [(stage, [output])] = executor.stages(Walk(until=STAGES[0]))
    moves_on = reference.settings.policy.uses("lazy")
    taken = reference.capture(executor.cache, stage, output, layers=layers, final=not moves_on)
    reference.write_once_more(executor.cache, taken, output)
    return reference.dump([taken], executor.plan)


def run(source: Settings | Reference, path: Walk | Plan | None = None, layers: Collection[int] = ()) -> Dump:
    """Run the stages. Without a plan, the model's greedy tokens are used and recorded as the plan."""
    reference, path = _loaded(source), path or Walk()
    stages = path.stages if isinstance(path, Plan) else STAGES[: STAGES.index(path.until) + 1]
    if isinstance(path, Plan):
        reference.provenance["given_tokens"] = True
    if "warm" in stages:
        settings = reference.settings
        reference.provenance |= {"bank_policy": str(settings.bank_policy), "restore": settings.restore}
    executor, captures = Executor(reference, _checked_cache(reference, layers)), list[Capture]()
    with progress("Running the stages", len(stages)) as advance:
        for stage, outputs in executor.stages(path):
            if captures:
                _ = captures[-1].tensors  # the run has moved on from it
            captures.append(reference.capture_stage(executor.cache, stage, outputs, layers))
            advance(1)
            if stage == "warm":  # the next stage runs in another process
                break

        def release() -> None:
            reference.write_once_more(executor.cache, captures[-1], outputs[-1])
            _ = captures[-1].tensors
            if "reopen" in stages and reference is not source:  # two copies of the weights may not fit
                del reference.runtime, executor.cache
                reference.backend.free_memory()

        if "reopen" not in stages:
            release()
            return reference.dump(captures, executor.plan)
        tokens = path.reopen_decoded if isinstance(path, Plan) else path.decode
        taken, fed = reopen(reference, executor.cache, outputs[-1].greedy[-1], tokens or 0, layers, release)
    return reference.dump([*captures, taken], replace(executor.plan, reopen_decoded=fed))


def _loaded(source: Settings | Reference) -> Reference:
    """Open the reference without reading its weights, so that a wrong layer or prompt is refused at once."""
    return source if isinstance(source, Reference) else Reference(source, evaluate=False)


def _checked_cache(reference: Reference, layers: Collection[int]) -> list[Any]:
    cache = reference.make_cache()
    present = {layer for name, _ in leaves(cache) if (layer := TensorKey.of(f"{name}.entry").layer) is not None}
    if absent := sorted(set(layers) - present):
        raise CacheOracleError(
            f"There is no layer {absent[0]} in the cache of {reference.settings.model or 'the built-in model'}: "
            f"it has {len(present)} layers, 0 to {max(present, default=0)}. Correct --layer."
        )
    return cache
