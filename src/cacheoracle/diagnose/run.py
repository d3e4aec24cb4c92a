"""Check an engine's output against the model: its converted weights, its prompt, its tensors and its text."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from cacheoracle.causes import kinds
from cacheoracle.causes.findings import Explanation
from cacheoracle.compare.context import StateComparison, compare_tokens
from cacheoracle.diagnose import inputs, prompts, suspects
from cacheoracle.diagnose.approximation import Approximation, declared
from cacheoracle.diagnose.budget import SearchBudget
from cacheoracle.diagnose.coverage import require_a_layer
from cacheoracle.diagnose.divergence import MeasuredLogits
from cacheoracle.diagnose.dump_check import DumpCheck
from cacheoracle.diagnose.inputs import EngineOutput
from cacheoracle.diagnose.options import CheckOptions
from cacheoracle.diagnose.result import CheckResult
from cacheoracle.diagnose.tokens import check_generated
from cacheoracle.diagnose.top_check import TopSetup
from cacheoracle.diagnose.top_native import check_top
from cacheoracle.diagnose.top_rows import split_top_tensors
from cacheoracle.errors import CacheOracleError
from cacheoracle.judge.result import Criteria
from cacheoracle.pin.settings import Settings
from cacheoracle.progress import progress
from cacheoracle.reference.editing.editor import Editor, adapter_for
from cacheoracle.reference.memory import has_room_for
from cacheoracle.reference.session import Reference
from cacheoracle.tensors.dtypes import BFLOAT16, FLOAT32, dtype_named
from cacheoracle.tensors.dump import Dump
from cacheoracle.weights.result import WeightAudit

__all__ = ["CheckOptions", "OutputChecker", "check", "output_checker"]
SomeResult = TypeVar("SomeResult", bound=CheckResult)


@dataclass(frozen=True)
class OutputChecker:
    """This checks any number of an engine's outputs, after one audit of the converted file that the engine loads."""

    settings: Settings
    approximation: Approximation
    audit: WeightAudit | None = None
    folder: Path | None = None  # the model with the converted file's numbers

    def __call__(self, engine: EngineOutput, options: CheckOptions) -> CheckResult:
        audit = self.audit
        if audit is not None and audit.faults:  # an audit with faults is false
            result = _without_tensors(engine.dump, Dump(str(audit.original.path), [], "model"), options.criteria)
            note = f"The fault is in {options.weights}, so the engine was not checked. `cacheoracle weights` says more."
            places = [suspects.of_weight(cause.tensor) for cause in audit.causes][: suspects.MOST_SUSPECTS]
            return replace(result, explanation=Explanation(audit.causes, notes=[note]), suspects=places)
        result, logits = _check(engine, self.settings, options, self.approximation, self.folder)
        result = self.with_audit(result, options)
        return _with_cost_of_format(result, logits, self.settings, audit) if logits and audit is not None else result

    def with_audit(self, result: SomeResult, options: CheckOptions) -> SomeResult:
        """Add what the audit of the converted file has said, if there was one."""
        if self.audit is None:
            return result
        note = f"{options.weights} is an honest conversion, and the reference ran its numbers."
        return replace(result, notes=[note, *result.notes], warnings=[*result.warnings, *self.audit.warnings])


def check(engine: EngineOutput, settings: Settings, options: CheckOptions) -> CheckResult:
    inputs.require_tokens(engine.dump, settings)
    with output_checker(settings, options) as checker:
        return checker(engine, options)


@contextmanager
def output_checker(settings: Settings, options: CheckOptions) -> Iterator[OutputChecker]:
    """A converted file is audited first, since a reference that ran a broken conversion would pass it."""
    SearchBudget(options.seconds)  # a wrong option is refused before any work
    if options.weights and options.weight_format:
        raise CacheOracleError("--weights gives the engine's own numbers, so --weight-format does not apply. Drop one.")
    approximation = declared(options.weight_format, options.activation_format, options.approximate)
    if options.weights is None:
        yield OutputChecker(settings, approximation)
        return
    from cacheoracle.reference.conversion import audit_conversion, converted_model

    audit = audit_conversion(options.weights, settings, accept_noise=True)
    with nullcontext() if audit.faults else converted_model(audit, settings) as folder:
        yield OutputChecker(settings, approximation.with_kernels_for(audit), audit, folder)


def _with_cost_of_format(
    result: CheckResult, logits: MeasuredLogits, settings: Settings, audit: WeightAudit
) -> CheckResult:
    """Run the original weights once, after the converted ones are freed. The verdict does not depend on it."""
    gc.collect()
    reason = f"{audit.original.path} needs more memory than is free."
    if has_room_for(2 * sum(file.stat().st_size for file in audit.original.path.glob("*.safetensors"))):
        try:
            with progress("Running the original weights"):
                original = Reference.for_any_dtype(replace(settings, tokens=logits.plan.tokens))
                return replace(result, logits=logits.with_cost(Editor(adapter_for(original), logits.plan)))
        except CacheOracleError as error:
            reason = str(error)
    return replace(result, notes=[*result.notes, f"The cost of the format was not measured: {reason}"])


def _check(
    engine: EngineOutput,
    settings: Settings,
    options: CheckOptions,
    approximation: Approximation,
    folder: Path | None,
) -> tuple[CheckResult, MeasuredLogits | None]:
    (native, tops), budget = split_top_tensors(engine.dump), SearchBudget(options.seconds)
    tokens = settings.tokens if options.prompt_is_given else tuple(native.tokens or ()) or settings.tokens
    reference = Reference.for_any_dtype(replace(settings, tokens=tokens), folder)
    oracle = Dump("the reference", [], "model", {}, reference.tokens, reference.config, reference.provenance)
    result = _without_tensors(native, oracle, options.criteria)
    if options.prompt_is_given and (difference := compare_tokens(native, oracle)):
        cause = prompts.token_mismatch(native.tokens or (), reference.tokens, prompts.tokenizer_of(reference))
        return replace(result, tokens=difference, explanation=Explanation([cause])), None
    approximation = replace(approximation, tf32=reference.allows_tf32)  # a copy, which will keep this model's weights
    stated = dtype_named(settings.dtype) if settings.dtype else None
    run = DumpCheck(native, reference, stated, approximation, options, budget)
    if native.tensors:
        result = run.tensors()
    if tops or engine.reply:
        setup = TopSetup(run.adapter, options.criteria, approximation, budget, stated, options.on_located)
        result = check_top(result, engine, tops, setup, options.reading)
    harmless = all(kinds.KINDS[cause.id].changes == "noise" for cause in result.causes)
    if engine.generated is not None and (result.passed or not result.outcomes or (result.causes and harmless)):
        # Tokens alone show no precision, and the coarsest usual one accuses the fewest correct engines.
        dtype = BFLOAT16 if run.dtype == FLOAT32 and not (settings.dtype or native.tensors) else run.dtype
        result = check_generated(result, run.adapter, run.plan.tokens, engine.generated, dtype, approximation, budget)
    if result.passed and result.coverage:
        require_a_layer(result.coverage, native.label)
    odd = prompts.prompt_warnings(native.tokens, reference) if native.tokens and not options.prompt_is_given else []
    return replace(result, warnings=[*odd, *run.warnings]), run.logits


def _without_tensors(native: Dump, oracle: Dump, criteria: Criteria) -> CheckResult:
    state = StateComparison(0, [], [], [])
    return CheckResult("different", native, oracle, criteria, [], [], None, state, {}, Explanation(), [], searched=True)
