"""A plan on the framework's own kernels, for comparing bits."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace

from cacheoracle.pin.plan import Plan
from cacheoracle.pin.policies import RAW
from cacheoracle.reference.editing.adapter import Adapter
from cacheoracle.reference.editing.run import LayerRun, Run
from cacheoracle.reference.editing.structure import Structure
from cacheoracle.reference.executor import Executor
from cacheoracle.reference.logical import Part
from cacheoracle.tensors.dump import Dump
from cacheoracle.tensors.positions import Positions

_ROWS = ("batch", "position", "dim")


def exact_dump(
    adapter: Adapter, plan: Plan, run: Run, rows: Mapping[str, int] | None = None, flat: bool = False
) -> Dump:
    """Return each stage of the plan. `rows` says how many rows of each output the prefill keeps, if not `run.rows`.

    With `run.with_choices`, a stage has its `next_tokens` too. A run that stops gives only what the layers have
    written by then.
    """
    reference, structure = adapter.reference, Structure.of(adapter, flat)
    layers = LayerRun(adapter, structure, run)
    executor, captures = Executor(reference, reference.make_cache(), layers), []
    with ExitStack() as stack:
        for change in (*run.changes, adapter.any_dtype):
            stack.enter_context(change())
        stack.enter_context(reference.backend.listening(layers, structure.all_modules))
        for stage, outputs in executor.stages(plan, rows=run.rows):
            if layers.depth < 0 and not flat:  # the model calls the parts of its layers itself
                break
            taken = reference.capture(executor.cache, stage, None, RAW, final=stage == plan.stages[-1])
            end = (
                layers.step.start + layers.step.length if stage != "verify" else len(plan.tokens + (plan.drafts or ()))
            )
            arrays = layers.take(outputs)
            has_choices = arrays.pop("choices", None) is not None
            for name, array in arrays.items():
                array = array[:, -rows[name] :] if rows and name in rows and not layers.step.stage else array
                axes = _ROWS if array.ndim == 3 and name != "logits" else None
                taken.add(name, Part(array, axes, Positions.starting_at(end - array.shape[1])), copy=False)
            if has_choices:
                chosen = [token for each in outputs for token in each.greedy][0 if layers.step.stage else -1 :]
                taken.add("next_tokens", Part(reference.token_array(chosen), ("batch", "step")))
            if run.with_probes:
                cached = [each for each in taken.tensors if not each.name.endswith(".input")]
                taken.tensors = [replace(each, stage=stage) for each, _ in layers.probes.take(cached)]
            captures.append(taken)
            if run.stop and layers.step.stage == run.stop.stage:
                break
    if not captures:
        return exact_dump(adapter, plan, run, rows, flat=True)
    dump = reference.dump(captures, executor.plan)
    return replace(dump, provenance=dump.provenance | {"dtype": run.dtype.name}, in_execution_order=run.with_probes)
