"""Check the engine's tensors: compare the bits, try other routes, and search for mistakes."""

import shlex
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from cacheoracle.causes import kinds
from cacheoracle.causes.findings import Cause, Explanation
from cacheoracle.diagnose import inputs, suspects
from cacheoracle.diagnose.approximation import Approximation
from cacheoracle.diagnose.budget import SearchBudget
from cacheoracle.diagnose.coverage import coverage_of
from cacheoracle.diagnose.divergence import LogitRows, MeasuredLogits, equal_bits, measure_logits
from cacheoracle.diagnose.observations import Observation, observe
from cacheoracle.diagnose.options import CheckOptions
from cacheoracle.diagnose.plain_fit import plain_fit
from cacheoracle.diagnose.precision import coarser_than_peers, shown_dtype
from cacheoracle.diagnose.result import CheckInterrupted, CheckResult
from cacheoracle.diagnose.routes import find_route, route_cause
from cacheoracle.diagnose.tensors import TensorCheck
from cacheoracle.diagnose.tokens import check_next_tokens
from cacheoracle.judge.result import Criteria
from cacheoracle.judge.verdict import judge
from cacheoracle.pin.plan import Plan
from cacheoracle.pin.settings import Settings
from cacheoracle.progress import progress
from cacheoracle.reference.editing.editor import Editor, adapter_for
from cacheoracle.reference.editing.exact import exact_dump
from cacheoracle.reference.editing.run import Run
from cacheoracle.reference.editing.structure import Structure
from cacheoracle.reference.session import Reference
from cacheoracle.tensors.dtypes import BFLOAT16, FLOAT32, DType, find_dtype
from cacheoracle.tensors.dump import Dump
from cacheoracle.tensors.names import STAGES
from cacheoracle.text import percent


class DumpCheck:
    def __init__(
        self,
        native: Dump,
        reference: Reference,
        stated: DType | None,
        approximation: Approximation,
        options: CheckOptions,
        budget: SearchBudget,
    ) -> None:
        self.reference, self.options, self.budget = reference, options, budget
        self.adapter, self.planned = adapter_for(reference), inputs.plan_of(native, reference)
        reached = [stage for stage in native.stages if stage in STAGES] or STAGES[:1]
        whole = options.criteria.complete and options.reading.stage is None
        self.plan = self.planned if whole else self.planned.until(str(reached[-1]))
        self.native = inputs.with_known_names(native, reference)
        self.wanted = inputs.wanted_by(self.native, reference, len(self.plan.tokens))
        self.warnings: list[str] = []
        self.logits: MeasuredLogits | None = None
        self._editor: Editor | None = None
        self._observations: list[Observation] = []
        self.shown, stored = (
            shown_dtype(self.native, self.wanted.normalized),
            find_dtype(reference.provenance.get("stored_dtype") or reference.provenance.get("dtype") or ""),
        )
        # A cache in 8 bits hides the dtype of the computation, and so does a dump of hashes.
        recorded = None if any(each.source for each in native.tensors) else native.provenance.get("dtype")
        self.approximation = approximation
        self.dtype = stated or self.shown or find_dtype(recorded or "") or stored or BFLOAT16
        self._why_narrower = "as --dtype or the pin says"
        if self.shown == FLOAT32 and not stated and stored and stored.size == 2:
            first = self.plan.tokens[:2]
            own = exact_dump(self.adapter, Plan(first, (len(first),)), replace(self.wanted.run, dtype=stored, rows=1))
            names = {tensor.name for tensor in self.native.tensors}
            alike = [tensor for tensor in own.tensors if tensor.name in names] or own.tensors
            if shown_dtype(replace(own, tensors=alike)) == FLOAT32:
                self.dtype, self._why_narrower = stored, f"since this model gives float32 tensors also in {stored}"

    def tensors(self) -> CheckResult:
        result = self._judged()
        rows = LogitRows.of([outcome.comparison.pair for outcome in result.outcomes], self.wanted.normalized)
        if rows is None:
            return result
        if self._editor is None and self.options.weights is None:
            return replace(result, logits=equal_bits(rows, self.dtype)) if result.verdict == "identical" else result
        with progress("Measuring the logits"):
            editor = self._editor or self._editor_for(result.oracle)
            self.logits = measure_logits(rows, editor, self._observations, self.dtype, self.approximation)
        return replace(result, logits=self.logits.figures)

    def _editor_for(self, oracle: Dump) -> Editor:
        return Editor(self.adapter, replace(self.plan, rollback=(oracle.plan or {}).get("rollback")))

    def _judged(self) -> CheckResult:
        if self.dtype == FLOAT32:
            self.adapter.use_true_float32()
        with progress("Running the reference"):
            oracle = self._exact(self.plan, self.wanted.run)
        compared = self._judge(oracle, self.options.criteria)
        pairs = [outcome.comparison.pair for outcome in compared.outcomes]
        if compared.verdict in ("identical", "measurement") or not any(pair.has_bytes for pair in pairs):
            return self._covered(compared, None)
        self._search: TensorCheck | None = None
        try:
            return self._explained(compared, oracle)
        except KeyboardInterrupt:
            found = self._search.result(finished=False) if self._search else replace(compared, verdict="different")
            note = "The search was interrupted, so this is only what it had found."
            raise CheckInterrupted(replace(found, notes=[note, *found.notes])) from None

    def _explained(self, compared: CheckResult, oracle: Dump) -> CheckResult:
        pairs = [outcome.comparison.pair for outcome in compared.outcomes]
        with progress("Measuring the noise"):
            editor = self._editor = self._editor_for(oracle)
            if coarse := coarser_than_peers(pairs):
                compared = replace(compared, verdict="different", explanation=Explanation([coarse]), searched=True)
            observations = self._observations = (
                []
                if coarse or _is_only_layout(compared)
                else observe(pairs, editor, self.wanted.normalized, self.wanted.run.with_probes)
            )
            if not observations:
                compared = replace(compared, verdict="different") if _is_only_layout(compared) else compared
                first = next(iter(compared.causes), None)
                places = (
                    suspects.writer_of(first.tensor, editor.structure, None) if first and not compared.passed else []
                )
                return self._covered(replace(compared, suspects=places), editor.structure)
            plain = plain_fit(editor, observations, self.dtype, self.wanted.run, self.approximation)
        if self.shown and self.shown.epsilon < self.dtype.epsilon:
            start = f"The dump's values look like {self.shown}"
            if not plain.looks_rounded:
                self.warnings.append(
                    f"{start}, and some are too exact for {self.dtype}, so it was judged as {self.shown}."
                )
                cast = plain.setup.run.rounding or self.approximation.cast
                self.dtype, self.approximation = self.shown, replace(self.approximation, cast=cast)
                return self._judged()
            self.warnings.append(
                f"{start}, but the noise is that of {self.dtype}, {self._why_narrower}. "
                f"If the engine computes in {self.shown}, pass --dtype {self.shown} for a far sharper test."
            )
        self.approximation = plain.setup.approximation  # it now says which weights are replayed
        if not plain.failed:
            self.options.on_within_noise()
        found = (
            None
            if plain.failed or not self.options.try_routes
            else find_route(self.adapter, self._exact, observations, oracle, self.plan, self.wanted.run)
        )
        if found and self._judge(found[1], replace(self.options.criteria, explain=False)).verdict == "identical":
            verdict = "within-tolerance" if compared.criteria.accept_noise else compared.verdict
            explanation = Explanation([route_cause(found[0], self.plan, compared.first)])
            return self._covered(replace(compared, verdict=verdict, explanation=explanation, searched=True), None)
        self._search = TensorCheck(compared, plain, self.budget, self._trace_command())
        result = self._search.run(self.options.on_located)
        if [cause.id for cause in result.causes] == [kinds.ROUNDING_NOISE] and result.searched:
            result = check_next_tokens(result, editor, self.dtype, self.approximation)
        return self._covered(result, editor.structure)

    def _exact(self, plan: Plan, run: Run) -> Dump:
        has_tokens = any(tensor.name == "next_tokens" for tensor in self.native.tensors)
        oracle = exact_dump(
            self.adapter, plan, replace(run, dtype=self.dtype, with_choices=has_tokens), self.wanted.rows
        )
        return inputs.as_log_probabilities(oracle) if self.wanted.normalized else oracle

    def _judge(self, oracle: Dump, criteria: Criteria) -> CheckResult:
        """`diff` is asked for its causes only: whether the error is noise is measured here."""
        result = judge(
            self.native, oracle, replace(criteria, accept_noise=False, shared_only=True), self.options.reading
        )
        kept: dict[str, Any] = {
            each.name: getattr(result, each.name) for each in fields(result) if each.name != "used_model"
        }
        return replace(CheckResult(**kept), criteria=criteria)

    def _covered(self, result: CheckResult, structure: Structure | None) -> CheckResult:
        """Add the coverage. A bound on what could hide is true only where there is no gap."""
        pairs = [outcome.comparison.pair for outcome in result.outcomes]
        depth = len(structure.layers if structure and structure.layers else self.reference.runtime.layers)
        coverage = coverage_of(pairs, self.planned, depth, self.reference.runtime.config, structure)
        if structure and (fault := self.adapter.rebuilding_fault()):
            gap = f"the keys of config.json, since the model cannot be built again ({fault})"
            coverage = replace(coverage, not_recognised=[*coverage.not_recognised, gap])
        noise: list[Cause] = [each for each in result.causes if each.id == kinds.ROUNDING_NOISE and result.searched]
        if noise and not coverage.not_reached and not coverage.not_recognised:
            coverage = replace(coverage, bound=noise[0].details["sensitivity"])
            bound = percent(coverage.bound or 0)
            advice = f"A bug of an untried kind could still hide, with a relative error of up to {bound}."
            result = replace(result, explanation=replace(result.explanation, causes=[replace(noise[0], advice=advice)]))
        return replace(result, coverage=coverage)

    def _trace_command(self) -> str:
        settings, tokens = self.reference.settings, self.plan.tokens
        words = ["cacheoracle", "trace", *(["--model", settings.model] if settings.model else [])]
        words += ["--runtime", settings.runtime] if settings.runtime != Settings().runtime else []
        listed = ",".join(map(str, tokens)) if len(tokens) <= 12 else "TOKENS.json"
        file = next((path for path in [f"{self.native.label}/tokens.json"] if Path(path).is_file()), listed)
        return shlex.join([*words, "--dtype", self.dtype.name, "--tokens", file])


def _is_only_layout(compared: CheckResult) -> bool:
    """Return whether `diff` has proven that the right numbers were stored in another order, and found no more."""
    causes = compared.causes
    return bool(causes) and all(kinds.KINDS[each.id].family == "layout" and each.proof != "pattern" for each in causes)
