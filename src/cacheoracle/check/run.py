"""Check an engine's output against the model: compare the bits, try other routes, and search for mistakes."""

import re
import shlex
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from cacheoracle.align.options import ReadOptions
from cacheoracle.causes import kinds
from cacheoracle.causes.findings import Cause, Explanation
from cacheoracle.check import inputs, thresholds, wording
from cacheoracle.check.effects import Effects
from cacheoracle.check.fit import Fit, FitSetup
from cacheoracle.check.from_text import check_generated
from cacheoracle.check.inputs import EngineOutput
from cacheoracle.check.observations import Observation, observe
from cacheoracle.check.result import CheckInterrupted, CheckResult
from cacheoracle.check.routes import find_route
from cacheoracle.check.search import Search
from cacheoracle.errors import CacheOracleError
from cacheoracle.judge.result import Criteria, Result
from cacheoracle.judge.verdict import judge
from cacheoracle.mistakes.catalogue import catalogue
from cacheoracle.mistakes.mistake import Mistake, Model
from cacheoracle.pin.plan import steps_of
from cacheoracle.pin.settings import Settings
from cacheoracle.progress import progress
from cacheoracle.reference.editing.editor import Editor, adapter_for
from cacheoracle.reference.editing.exact import exact_prefill
from cacheoracle.reference.editing.forward import Run
from cacheoracle.reference.session import Reference
from cacheoracle.tensors.config import ModelConfig
from cacheoracle.tensors.dtypes import FLOAT32, DType
from cacheoracle.tensors.dump import Dump
from cacheoracle.tensors.names import TensorKey
from cacheoracle.text import counted, percent

_RESIDUAL = re.compile(r"layers\.([0-9]+)\.input")
_NOISE_RUNS, _NOISE_RUNS_OF_FEW_ROWS = 3, 8


def check(
    engine: EngineOutput, settings: Settings, criteria: Criteria, options: ReadOptions, effects: Effects | None = None
) -> CheckResult:
    native = inputs.prefill_stage(engine.dump)
    inputs.require_tokens(native, settings)
    # The weights stay as they are stored, and each run casts one layer at a time.
    reference = Reference(replace(settings, dtype=None, tokens=tuple(native.tokens or ()) or settings.tokens))
    tokens = inputs.prompt_tokens(native, reference)
    dtype = inputs.engine_dtype(native, settings, reference.provenance.get("dtype"))
    generated = engine.generated
    if not native.tensors:
        assert generated is not None
        return check_generated(reference, native, tokens, generated, dtype, criteria)
    result = _Check(reference, native, tokens, dtype, criteria, options).run(effects)
    if generated is None or (result.causes and [cause.id for cause in result.causes] != [kinds.ROUNDING_NOISE]):
        return result
    try:
        found = check_generated(reference, native, tokens, generated, dtype, criteria)
    except CacheOracleError as error:
        return replace(result, notes=[*result.notes, str(error).partition(" Dump ")[0]])
    return replace(
        result, verdict="different", explanation=found.explanation, candidates=found.candidates, searched=True
    )


class _Check:
    def __init__(
        self,
        reference: Reference,
        native: Dump,
        tokens: list[int],
        dtype: DType,
        criteria: Criteria,
        options: ReadOptions,
    ) -> None:
        self.reference, self.native, self.tokens, self.dtype = reference, native, tokens, dtype
        self.criteria, self.options = criteria, options
        self.adapter = adapter_for(reference)
        self.rows = inputs.output_rows(native, reference, ModelConfig(reference.config).hidden_size, len(tokens))
        self.steps = steps_of(len(tokens), reference.settings.prefill_step)
        self.residual = any(
            re.search(r"input$|hidden_state|layers?[._][0-9]+(\.output)?$", tensor.name) for tensor in native.tensors
        )

    def run(self, effects: Effects | None) -> CheckResult:
        if self.dtype == FLOAT32:
            self.adapter.use_true_float32()
        with progress("Running the reference"):
            oracle = self._prefill(self.steps, (), None)
        compared = self._judge(oracle, self.criteria)
        pairs = [outcome.comparison.pair for outcome in compared.outcomes]
        if (
            compared.verdict in ("identical", "measurement")
            or compared.tokens
            or not any(pair.has_bytes for pair in pairs)
        ):
            return _result(compared)
        if _is_only_layout(compared):
            return _result(compared)
        with progress("Measuring the noise"):
            editor = Editor(self.adapter, self.tokens)
            observations = observe(pairs, editor)
            if not observations:
                return _result(compared)
            plain = Fit(replace(self._setup(editor, observations), effects=effects))
        if plain.first_bad is None and (routed := self._route(compared, oracle, observations)) is not None:
            return routed
        search = Search(plain.setup, partial(self._catalogue, compared), plain)
        try:
            search.run()
        except KeyboardInterrupt:
            raise CheckInterrupted(self._conclude(compared, search, finished=False)) from None
        return self._conclude(compared, search)

    def _prefill(self, steps: tuple[int, ...], changes: Any, layers: int | None) -> Dump:
        return exact_prefill(self.adapter, self.tokens, self.dtype, steps, self.rows, self.residual, changes, layers)

    def _judge(self, oracle: Dump, criteria: Criteria) -> Result:
        """`diff` is asked for its causes only: whether the error is noise is measured here."""
        return judge(self.native, oracle, replace(criteria, accept_noise=False, shared_only=True), self.options)

    def _setup(self, editor: Editor, observations: list[Observation]) -> FitSetup:
        given = {
            int(match[1]): each.native
            for each in observations
            if (match := _RESIDUAL.fullmatch(each.name))
            and len(each.native) == len(self.tokens)
            and each.axis is not None
        }
        run = Run(
            inputs=given,
            with_inputs=self.residual,
            logit_rows=max((len(each.native) for each in observations if each.name == "logits"), default=1),
        )
        if self.dtype != FLOAT32 and self.dtype.name != self.reference.provenance.get("dtype"):
            # An engine that computes in a narrow dtype may have cast the weights to it. That is noise, and known.
            run = min((replace(run, rounding=self.dtype), run), key=partial(_distance, editor, observations))
        few = sum(len(each.native) for each in observations) < 600 or len(editor.structure.steps) <= 8
        return FitSetup(editor, observations, self.dtype, run, _NOISE_RUNS_OF_FEW_ROWS if few else _NOISE_RUNS)

    def _catalogue(self, compared: Result, fit: Fit) -> list[Mistake]:
        guesses = {
            key: value
            for cause in compared.causes
            for key, value in cause.params.items()
            if isinstance(value, int | float) and value
        }
        config = self.reference.runtime.config
        structure = fit.setup.editor.structure
        return catalogue(
            Model(
                structure,
                ModelConfig(config),
                config,
                self.adapter.with_config,
                len(self.tokens),
                self.dtype,
                fit.first_bad_position,
                guesses,
                any(TensorKey.of(each.name).role == "keys" for each in fit.observations),
            )
        )

    def _route(self, compared: Result, oracle: Dump, observations: list[Observation]) -> CheckResult | None:
        found = find_route(self.adapter, self._prefill, observations, oracle, self.steps)
        if found is None or self._judge(found[1], replace(self.criteria, explain=False)).verdict != "identical":
            return None
        route, first = found[0], compared.first
        cause = Cause(
            kinds.ROUTE,
            "exact",
            {"steps": list(route.steps)} if route.steps != self.steps else {},
            first.pair.stage if first else None,
            first.pair.name if first else None,
            f"The engine is right, and takes another route: it {' and '.join(route.texts)}.",
            "When the reference does the same, every bit is equal. Change that step to get the reference's bits.",
            0.0,
            "--tolerance noise",
            {"route": list(route.texts)},
        )
        verdict = "within-tolerance" if self.criteria.accept_noise else compared.verdict
        return _result(
            compared, verdict=verdict, criteria=self.criteria, explanation=Explanation([cause]), searched=True
        )

    def _conclude(self, compared: Result, search: Search, finished: bool = True) -> CheckResult:
        """Mistakes that the reference was run with go before what the two dumps alone suggest."""
        causes = wording.finding_causes(search, self.reference.runtime.config) if search.findings else []
        clean = search.fit.first_bad is None and search.closest is None
        named = [cause for cause in compared.causes if cause.id != kinds.ROUNDING_NOISE and cause.id != kinds.UNKNOWN]
        patterns = [cause for cause in named if kinds.KINDS[cause.id].family == "upstream"]
        stored = [cause for cause in named if cause not in patterns and (cause.proof != "pattern" or not clean)]
        other_fault = _has_other_fault(compared)
        if causes:
            causes += [cause for cause in stored if cause.id == kinds.METADATA]
        elif any(cause.id not in kinds.HARMLESS for cause in stored) or (clean and (stored or other_fault)):
            return _result(compared, criteria=self.criteria, candidates=wording.candidates(search))
        if not clean and finished:
            causes.append(wording.unknown_cause(search, self._trace_command(), patterns))
        elif not causes and finished:
            causes.append(wording.noise_cause(search))
        verdict = "different"
        if [cause.id for cause in causes] == [kinds.ROUNDING_NOISE] and (self.criteria.accept_noise or compared.passed):
            verdict = "within-tolerance"
            if not compared.passed:
                self._require_sharp(causes[0])
        errors = wording.tensor_errors(search)
        floors = {(compared.outcomes[0].comparison.pair.stage, each.tensor): each.noise for each in errors}
        limits = {key: thresholds.BAD_TENSOR * noise for key, noise in floors.items()}
        return _result(
            compared,
            verdict=verdict,
            criteria=self.criteria,
            explanation=Explanation(causes, floors, _limits_of(search, finished), limits),
            candidates=wording.candidates(search),
            errors=errors,
            precision=self.dtype.name,
            searched=True,
        )

    def _require_sharp(self, noise: Cause) -> None:
        if (hidden := noise.details["sensitivity"]) > self.criteria.max_hidden:
            raise CacheOracleError(
                f"No mistake shows in {self.native.label}, but the noise is so large that a fault of "
                f"{percent(hidden)} of a tensor could hide in it, so that is no pass. Dump each layer's input too, "
                "run the engine in a finer dtype with a cache that is not quantized, or accept the bound with "
                f"--max-hidden {hidden + 0.005:.2f}."
            )

    def _trace_command(self) -> str:
        settings = self.reference.settings
        words = ["cacheoracle", "trace", *(["--model", settings.model] if settings.model else [])]
        words += ["--runtime", settings.runtime] if settings.runtime != Settings().runtime else []
        listed = ",".join(map(str, self.tokens)) if len(self.tokens) <= 12 else "TOKENS.json"
        file = next((path for path in [f"{self.native.label}/tokens.json"] if Path(path).is_file()), listed)
        return shlex.join([*words, "--dtype", self.dtype.name, "--tokens", file])


def _distance(editor: Editor, observations: list[Observation], run: Run) -> float:
    first = [each for each in observations if each.moment[0] <= observations[0].moment[0] + 1]
    arrays = editor.run(replace(run, stop=first[-1].moment)).arrays
    return sum(float(abs(each.native - each.rows(arrays)).mean() / (abs(each.native).mean() or 1)) for each in first)


def _is_only_layout(compared: Result) -> bool:
    """Return whether `diff` has proven that the right numbers were stored in another order, and found no more."""
    causes = compared.causes
    return bool(causes) and all(kinds.KINDS[each.id].family == "layout" and each.proof != "pattern" for each in causes)


def _has_other_fault(compared: Result) -> bool:
    """Return whether something differs that no rounding can explain, and that the observations leave out."""
    if compared.state.differences or (compared.criteria.complete and compared.missing):
        return True
    unequal = [outcome.comparison for outcome in compared.unequal]
    numeric = [each for each in unequal if each.pair.dtype.is_float or each.pair.oracle.key.component == "codes"]
    return len(numeric) < len(unequal) or any(each.differing is None or each.pair.lengths for each in unequal)


def _limits_of(search: Search, finished: bool) -> list[str]:
    notes = [] if finished else ["The search was interrupted, so this is only what it had found."]
    names = {each.name for each in search.setup.observations}
    if search.fit.first_bad is None and "logits" not in names:
        unseen = (
            "The head was"
            if "hidden" in names
            else "What follows the last dumped tensor, up to the final norm and the head, was"
        )
        notes.append(f"{unseen} not checked. Dump the logits too.")
    if flips := len(search.fit.routing.flips):
        notes.append(f"Rounding decided {counted(flips, 'near tie')} of a router otherwise; the reference followed.")
    if search.findings and search.fit.first_bad is None and finished:
        notes.append("Check again after the fix: a further mistake was not looked for in single layers.")
    if search.exhausted and search.fit.first_bad:
        notes.append("The search reached its limit of work. With the KV cache or each layer's input it goes further.")
    if search.scan and search.scan.unscreened:
        notes.append(f"{len(search.scan.unscreened)} mistakes were tried in all layers, but not in each layer alone.")
    return notes


def _result(compared: Result, **changes: Any) -> CheckResult:
    kept = {each.name: getattr(compared, each.name) for each in fields(compared) if each.name != "used_model"}
    return CheckResult(**kept | changes)
