"""Filling a case with what the operation makes of it, here and in fresh processes."""

import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from cacheoracle.align.load import load
from cacheoracle.errors import CacheOracleError
from cacheoracle.experiments.primitive.cases import Case, read_cases
from cacheoracle.experiments.primitive.findings import ContractCheck, ContractFinding
from cacheoracle.experiments.primitive.samples import incoming_gradient
from cacheoracle.formats.dump.files import write_dump
from cacheoracle.judge.result import Criteria
from cacheoracle.judge.verdict import judge
from cacheoracle.reference.child import run_child
from cacheoracle.reference.mlx.operations.operation import Named, NoBackward, Primitive
from cacheoracle.tensors.dump import Dump

FRESH_PROCESSES = 2


def fill(case: Case, operation: Primitive, seed: int, differentiate: bool) -> str:
    """Run the forward, then the backward. If there are no gradients, return the reason."""
    case.outputs, after = operation.forward(case.inputs)
    case.after = [("forward", *pair) for pair in zip(case.inputs, after, strict=True)]
    if not case.outputs[0].size:
        raise CacheOracleError(f"{operation.name} gave an empty result. Give larger shapes with --input.")
    if not differentiate or not case.outputs[0].dtype.is_float:
        return "the result is quantized" if not differentiate else "the result is not a float"
    incoming = case.incoming or incoming_gradient(case.outputs[0], seed)
    try:
        case.gradients, after = operation.backward(case.inputs, incoming)
    except NoBackward as reason:
        return str(reason)
    case.incoming = incoming
    # MLX runs the forward again on the way, so the backward is blamed only for inputs that the forward spared.
    spared = [np.array_equal(before.bits(), now.bits()) for _, before, now in case.after] + [True]
    pairs = zip([*case.inputs, incoming], after, spared, strict=True)
    case.after += [("backward", before, now) for before, now, clean in pairs if clean]
    return ""


def dump_of(cases: list[Case], label: str) -> Dump:
    return Dump(label, [tensor for case in cases for tensor in case.tensors], "primitive", in_execution_order=True)


def check_inputs(check: ContractCheck, case: Case) -> None:
    for who, before, after in case.after:
        check.checked += before.size
        summary = f"The {who} changed {before.name}."
        if (before.dtype, before.shape) != (after.dtype, after.shape):
            check.add(ContractFinding("mutated-input", before.name, summary, before.size))
        else:
            changed = before.bits() != after.bits()

            check.flag("mutated-input", summary, case, replace(after, name=before.name), changed, case.numbers(before))


def check_repeat(check: ContractCheck, cases: list[Case], again: Dump, where: str) -> None:
    """Only the first tensor that differs is a finding, since the later ones follow from it."""
    result = judge(again, dump_of(cases, "the first run"), Criteria(complete=True, explain=False))
    check.checked += sum(outcome.comparison.pair.oracle.size for outcome in result.outcomes)
    if result.first is None or check.findings:
        return
    pair = result.first.pair
    if pair.name.startswith(("input", "incoming")):
        raise CacheOracleError(
            f"{again.label} has another {pair.label} than the first run. Repeat it on the same inputs."
        )
    summary = f"The same inputs gave other bits {where}."
    if pair.native.dtype != pair.oracle.dtype or pair.lengths:
        check.add(ContractFinding("not-repeatable", pair.name, summary, pair.oracle.size))
        return
    for case in cases:
        if case.name == pair.oracle.stage:
            differing = pair.native.bits() != pair.oracle.bits()
            check.flag("not-repeatable", summary, case, pair.native, differing, case.numbers(pair.oracle))


def check_fresh_processes(check: ContractCheck, cases: list[Case], named: Named) -> None:
    with tempfile.TemporaryDirectory(prefix="cacheoracle-") as name:
        folder = Path(name)
        write_dump(dump_of(cases, "the first run"), folder / "first")
        for number in range(FRESH_PROCESSES):
            run_child(_repeat_here, asdict(named), folder / "first", folder / str(number))
            check_repeat(check, cases, load(folder / str(number)), "in a fresh process")
    check.remarks.append(f"{FRESH_PROCESSES} fresh processes")


def rerun(cases: list[Case], operation: Primitive) -> Dump:
    again = [Case(case.name, case.inputs, case.elementwise, incoming=case.incoming) for case in cases]
    for case, first in zip(again, cases, strict=True):
        fill(case, operation, 0, differentiate=bool(first.gradients))
    return dump_of(again, "the second run")


def _repeat_here(named: dict[str, Any], first: str, again: str) -> None:
    with np.errstate(all="ignore"):
        write_dump(rerun(read_cases(load(Path(first))), Primitive(Named(**named))), Path(again))
