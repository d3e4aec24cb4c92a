"""A trace and an element's origin, for a terminal and as JSON."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from cacheoracle.report.listing import dump_document
from cacheoracle.report.terminal import remarks, verdict_word
from cacheoracle.tensors.bits import describe
from cacheoracle.tensors.dump import Tensor
from cacheoracle.text import counted, safe, some, table, wrapped

if TYPE_CHECKING:  # they import MLX
    from cacheoracle.experiments.trace.origin import Origin
    from cacheoracle.experiments.trace.probes import Trace
    from cacheoracle.reference.mlx.tracing.lineage import Step, Value

SHOWN_STEPS = 24


def trace_document(trace: Trace, path: Path | None) -> dict[str, Any]:
    changed = [outcome.comparison.pair.name for outcome in trace.observer.unequal]
    observer = {"compared": trace.observer.compared, "changed": changed, "repeats": trace.repeats}
    extras = {"verdict": trace.observer.verdict, "observer": observer, "path": path and str(path)}
    return dump_document(trace.dump) | extras


def render_trace(trace: Trace, path: Path | None) -> str:
    tensors, observer = trace.dump.ordered(), trace.observer
    if observer.passed:
        effect = f"probing changed no bit of the cache and outputs ({counted(observer.compared, 'tensor')})"
    else:
        changed = some([outcome.comparison.pair.name for outcome in observer.unequal], 2) or "the cache's state"
        effect = f"probing changed {changed}" if trace.repeats else f"{changed} differ even between runs without probes"
    blocks = [f"{verdict_word(observer.verdict)}  {counted(len(tensors), 'probe')}; {safe(effect)}"]

    # One layer of each kind stands for the rest, so that the list fits a screen or two.
    by_layer: dict[tuple[str | None, bool, int | None], list[Tensor]] = {}
    for tensor in tensors:
        if tensor.source is not None:
            by_layer.setdefault((tensor.stage, tensor.key.mtp, tensor.layer), []).append(tensor)
    kinds: dict[tuple[str, ...], list[Tensor]] = {}
    for (_, _, layer), group in by_layer.items():
        kinds.setdefault(tuple(each.name.replace(f"layers.{layer}.", "") for each in group), group)
    shown = {id(tensor) for group in kinds.values() for tensor in group}
    blocks.append(table(_row(tensor) for tensor in tensors if id(tensor) in shown))

    stored = sum(map(len, by_layer.values()))
    others = [f"{stored - len(shown):,} more are like these; --json lists all."] if stored > len(shown) else []
    others += [f"{len(tensors) - stored:,} in other layers keep only their hashes."] if stored < len(tensors) else []
    ending = f"Wrote {path}/. `cacheoracle diff NATIVE {path}` names the first probe that differs."
    blocks.append(wrapped(" ".join([*others, ending if path else "--dump writes them."])))
    odd = [each.label for each in tensors if each.health and each.health.nans + each.health.infinities][:1]
    warnings = [f"The first probe that is not finite is {name}. Follow an element of it with --origin." for name in odd]
    blocks.append(remarks(warnings, trace.dump.notes))
    return "\n\n".join(filter(None, blocks))


def origin_document(origin: Origin) -> dict[str, Any]:
    def value(each: Value) -> dict[str, Any]:
        bits, number = _bits(each)
        return {"index": list(each.index), "dtype": each.dtype.name, "bits": bits, "value": number}

    def step(each: Step) -> dict[str, Any]:
        operands = [{"role": role, **value(operand)} for role, operand in each.operands]
        facts = {"operation": each.operation, "site": each.site, "moves": each.moves}
        return facts | value(each.value) | {"operands": operands, "first": each.value.special if each.first else None}

    return {
        "verdict": "different" if origin.disturbed else "identical",
        "tensor": origin.tensor,
        "computed": value(origin.computed),
        "stored": value(origin.stored),
        "unobserved": value(origin.unobserved),
        "source": step(origin.source) if origin.source else None,
        "steps": [step(each) for each in origin.steps],
        "summary": " ".join(_conclusions(origin)),
    }


def render_origin(origin: Origin) -> str:
    rows: list[tuple[str, ...]] = []
    for at, step in enumerate(origin.steps):
        following = origin.steps[at + 1] if at + 1 < len(origin.steps) else None
        if step.moves and following and following.moves and not step.first:
            continue
        name = "(moved)" if step.moves and not step.first else step.operation
        note = f"<- first {step.value.special}" if step.first else ""
        rows.append((step.site, name, str(list(step.value.index)), *_bits(step.value), note))
    if len(rows) > SHOWN_STEPS:
        rows[SHOWN_STEPS // 2 : -SHOWN_STEPS // 2] = [(f"... {len(rows) - SHOWN_STEPS} more", *[""] * 5)]
    heading = f"{origin.tensor} {list(origin.stored.index)} is {' '.join(_bits(origin.stored))}"
    steps = table([("where", "operation", "index", "bits", "value", ""), *rows])
    return "\n\n".join([safe(heading), steps, *map(wrapped, _conclusions(origin))])


def _row(tensor: Tensor) -> tuple[str, ...]:
    return tensor.name, str(tensor.dtype), str(list(tensor.shape)), (tensor.raw or "")[:16]


def _bits(value: Value) -> tuple[str, str]:
    return value.dtype.hex(value.pattern), describe(value.pattern, value.dtype)


def _conclusions(origin: Origin) -> list[str]:
    said, last, oldest = [], origin.steps[-1], origin.steps[0]
    if origin.disturbed:
        said.append(
            f"Tracing changed this element: an ordinary run gives {' '.join(_bits(origin.unobserved))}. The steps are "
            "those of the model run uncompiled, one operation at a time, so they may not be the reference's own."
        )
    said += [_first_appearance(step) for step in origin.steps if step.first]
    if oldest.operation == "unseen":
        what = f"The {oldest.value.special} is already in" if oldest.value.special else "The steps start at"
        said.append(f"{what} an array whose computation cannot be traced, such as the result of a custom kernel.")
    if last.operation == "snapshot" and origin.stored != origin.unobserved:
        said.append(
            f"The {last.site} snapshot then changed it from {' '.join(_bits(origin.unobserved))} to "
            f"{' '.join(_bits(origin.stored))}. The model never held those bits."
        )
    return said or ["No -0.0, NaN or infinity arises in these steps."]


def _first_appearance(step: Step) -> str:
    special = step.value.special
    if step.operation == "snapshot":
        return f"The {special} appears only in the snapshot."
    if step.operation == "parameter":
        return f"The {special} is in the weights, at {step.site} {list(step.value.index)}."
    operands = ", ".join(f"{role} {list(value.index)} = {_bits(value)[1]}" for role, value in step.operands)
    place = f"{step.operation} in {step.site}" if step.site else step.operation
    if operands:
        return f"The {special} first appears in {place}, from {operands}."
    return f"The {special} first appears in {place}, from many elements, none of which causes it alone."
