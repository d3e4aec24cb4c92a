"""One operation, or a native kernel's dump of it, held to every contract that applies."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import get_args

import numpy as np

from cacheoracle.errors import CacheOracleError
from cacheoracle.experiments.primitive import layout, running, samples
from cacheoracle.experiments.primitive.backward import GradientTruth, check_gradient
from cacheoracle.experiments.primitive.cases import Case, read_cases
from cacheoracle.experiments.primitive.findings import Audit, Contract, ContractCheck
from cacheoracle.experiments.primitive.forward import check_output, check_range
from cacheoracle.experiments.primitive.quantization import check_quantization
from cacheoracle.experiments.primitive.truth import Formula, truth_of
from cacheoracle.progress import progress
from cacheoracle.reference.mlx.operations.operation import Named, NoBackward, Primitive
from cacheoracle.tensors.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from cacheoracle.tensors.dump import Dump

Checks = dict[Contract, ContractCheck]


def audit_operation(
    named: Named,
    dtype: DType = BFLOAT16,
    inputs: Sequence[samples.Input] = (),
    *,
    seed: int = 0,
    step: float | None = None,
    fresh_processes: bool = True,
) -> Audit:
    if dtype not in (BFLOAT16, FLOAT16, FLOAT32):
        raise CacheOracleError(f"An operation is not run in {dtype}. Choose bfloat16, float16 or float32.")
    with progress(f"Checking {named.name}"), np.errstate(all="ignore"):
        operation = Primitive(named)
        checks = _checks(operation, step, native=False)
        cases = _cases(operation, dtype, inputs, seed, "quantization" in checks)
        for case in cases:
            reason = running.fill(case, operation, seed, differentiate="derivative" in checks)
        running.check_repeat(checks["repeat"], cases, running.rerun(cases, operation), "in a second call")
        steady = not checks["repeat"].findings
        if steady and fresh_processes:
            running.check_fresh_processes(checks["repeat"], cases, named)
        if "derivative" in checks:
            checks["derivative"].skipped = reason
        for case in cases:
            running.check_inputs(checks["inputs"], case)
            if "quantization" in checks:
                check_quantization(checks["quantization"], case, operation, step)
            elif steady or checks["repeat"].findings[0].subject.startswith("gradient"):
                _check_numbers(checks, case, operation)
            else:
                checks["range"].skipped = checks["derivative"].skipped = "the forward does not repeat"
    call = operation.spelled(len(cases[0].inputs))
    provenance = {"operation": call, "dtype": dtype.name, "seed": seed, **operation.provenance}
    return Audit(call, cases, _finished(checks), replace(running.dump_of(cases, call), provenance=provenance))


def audit_native(named: Named, dumps: Sequence[Dump], *, step: float | None = None) -> Audit:
    """`dumps` are runs of one kernel on the same inputs. The named operation says what is true."""
    with progress(f"Checking {dumps[0].label}"), np.errstate(all="ignore"):
        operation = Primitive(named)
        checks = _checks(operation, step, native=True)
        cases = read_cases(dumps[0])
        checks["repeat"].skipped = "give --native again, with a second run's dump"
        checks["inputs"].skipped = "the dump has no after.N"
        if "derivative" in checks:
            checks["derivative"].skipped = "the dump has no gradient.N"
        for case in cases:
            alike = len({tensor.shape for tensor in (*case.inputs, case.outputs[0])}) == 1
            case.elementwise = alike and layout.is_elementwise(operation, len(case.inputs))
            running.check_inputs(checks["inputs"], case)
            if "quantization" in checks:
                check_quantization(checks["quantization"], case, operation, step)
            else:
                _check_numbers(checks, case, operation, _reference(case, operation, dumps[0].label))
        for again in dumps[1:]:
            running.check_repeat(
                checks["repeat"], cases, running.dump_of(read_cases(again), again.label), "in another run"
            )
    if not any(check.checked for check in checks.values() if check.contract not in ("inputs", "repeat")):
        raise CacheOracleError(
            f"No result in {dumps[0].label} can be judged against {operation.name}. ContractCheck its inputs."
        )
    return Audit(operation.spelled(len(cases[0].inputs)), cases, _finished(checks), dumps[0], native=True)


def _checks(operation: Primitive, step: float | None, native: bool) -> Checks:
    if step is not None and not (math.isfinite(step) and step > 0):
        raise CacheOracleError(f"--step is {step}. Give a finite number above zero.")
    quantizes = operation.has_inverse or step is not None
    left_out = (
        {"output", "range", "derivative"} if quantizes else {"quantization"} if native else {"quantization", "output"}
    )
    return {contract: ContractCheck(contract) for contract in get_args(Contract) if contract not in left_out}


def _finished(checks: Checks) -> list[ContractCheck]:
    for check in checks.values():
        check.skipped = "" if check.checked else check.skipped or "no input has a true value that can be told"
    return list(checks.values())


def _cases(
    operation: Primitive, dtype: DType, given: Sequence[samples.Input], seed: int, quantizes: bool
) -> list[Case]:
    count = len(operation.array_names)
    if not (given or quantizes or operation.parameters) and layout.is_elementwise(operation, count):
        return [Case(None, samples.elementwise_inputs(count, dtype, seed), True)]
    inputs = [*given, *layout.parameter_inputs(operation)] if given else layout.fitting_inputs(operation)
    if all(each.kind == "index" for each in inputs):
        raise CacheOracleError("Every input is an index, so there is no float to vary. Add one with --input.")
    names = ["ordinary"] if inputs[0].kind == "index" else samples.ARRAY_CASES
    return [Case(name, samples.array_inputs(inputs, name, dtype, seed), False) for name in names]


def _reference(native: Case, operation: Primitive, label: str) -> Case:
    """Return what MLX makes of a native kernel's inputs."""
    shape = operation.forward(native.inputs)[0][0].shape
    if shape != native.outputs[0].shape:
        raise CacheOracleError(
            f"{label} has an output of the shape {list(native.outputs[0].shape)}, but {operation.name} gives "
            f"{list(shape)} for its inputs. ContractCheck the operation's name, its --arg and the shapes."
        )
    reference = Case(native.name, native.inputs, native.elementwise, incoming=native.incoming)
    running.fill(reference, operation, 0, differentiate=bool(native.gradients))
    return reference


def _check_numbers(checks: Checks, case: Case, operation: Primitive, reference: Case | None = None) -> None:
    with operation.widened(case.arguments) as wide:
        truth = truth_of(operation.wide_forward, case)
        if wide == case.dtype and not reference:
            checks["range"].skipped = "the operation does not run in float64, so the true values are unknown"
        else:
            check_range(checks["range"], case, operation.wide_forward, truth)
        if reference:
            check_output(checks["output"], case, truth, case.numbers(reference.outputs[0]))
        for number in case.gradients:
            theirs = reference.gradients.get(number) if reference else None
            own = None if theirs is None else case.numbers(theirs)
            truths = GradientTruth(operation.wide_forward, truth, _wide_backward(operation, case, number), own)
            check_gradient(checks["derivative"], case, number, truths)


def _wide_backward(operation: Primitive, case: Case, number: int) -> Formula | None:
    assert case.incoming is not None
    formula = partial(operation.wide_backward, incoming=case.numbers(case.incoming), number=number)
    try:
        formula(case.arguments)
    except (CacheOracleError, NoBackward):
        return None
    return formula
