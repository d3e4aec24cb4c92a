"""Check an engine's output against the model: compare the bits, try other routes, and search for mistakes."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from cacheoracle.align.options import ReadOptions
from cacheoracle.causes import kinds
from cacheoracle.check import inputs
from cacheoracle.check.effects import Effects
from cacheoracle.check.fit import Fit, FitSetup
from cacheoracle.check.from_text import check_generated
from cacheoracle.check.inputs import EngineOutput
from cacheoracle.check.observations import Observation, observe
from cacheoracle.check.result import CheckInterrupted, CheckResult
from cacheoracle.check.routes import find_route
from cacheoracle.check.search import Search
from cacheoracle.check.verdict import as_check_result, route_result, search_result
from cacheoracle.errors import CacheOracleError
from cacheoracle.judge.result import Criteria, Result
from cacheoracle.judge.verdict import judge
from cacheoracle.mistakes.catalogue import catalogue
from cacheoracle.mistakes.mistake import Mistake, Model
from cacheoracle.pin.plan import steps_of
from cacheoracle.pin.settings import Settings
from cacheoracle.progress import progress
from cacheoracle.reference.editing.adapter import Change
from cacheoracle.reference.editing.editor import Editor, adapter_for
from cacheoracle.reference.editing.exact import exact_prefill
from cacheoracle.reference.editing.forward import Run
from cacheoracle.reference.session import Reference
from cacheoracle.tensors.config import ModelConfig
from cacheoracle.tensors.dtypes import FLOAT32, DType
from cacheoracle.tensors.dump import Dump
from cacheoracle.tensors.names import TensorKey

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
    if dtype == FLOAT32 and not settings.dtype and (narrow := inputs.dtype_hidden_by_model(reference, tokens)):
        note = (
            f"This model gives float32 tensors also when it runs in {narrow}, so {narrow} was assumed. "
            "If the engine computes in float32, pass --dtype float32."
        )
        dtype, native = narrow, replace(native, notes=[*native.notes, note])
    elif dtype.size == 2 and inputs.shown_dtype(native) == FLOAT32:
        note = (
            f"The dump's values look like float32, but the noise is that of {dtype}, as --dtype or the pin says. "
            "If the engine computes in float32, declare that for a far sharper test."
        )
        native = replace(native, notes=[*native.notes, note])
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
            return as_check_result(compared)
        if _is_only_layout(compared):
            return as_check_result(compared)
        with progress("Measuring the noise"):
            editor = Editor(self.adapter, self.tokens)
            observations = observe(pairs, editor)
            if not observations:
                return as_check_result(compared)
            plain = Fit(replace(self._setup(editor, observations), effects=effects))
        if plain.first_bad is None and (routed := self._route(compared, oracle, observations)) is not None:
            return routed
        search = Search(plain.setup, partial(self._catalogue, compared), plain)
        conclude = partial(search_result, compared, search, self.reference.runtime.config, self._trace_command())
        try:
            search.run()
        except KeyboardInterrupt:
            raise CheckInterrupted(conclude(finished=False)) from None
        return conclude()

    def _prefill(self, steps: tuple[int, ...], changes: Sequence[Change], layers: int | None) -> Dump:
        return exact_prefill(self.adapter, self.tokens, self.dtype, steps, self.rows, self.residual, changes, layers)

    def _judge(self, oracle: Dump, criteria: Criteria) -> Result:
        """`diff` is asked for its causes only: whether the error is noise is measured here."""
        result = judge(self.native, oracle, replace(criteria, accept_noise=False, shared_only=True), self.options)
        return replace(result, criteria=criteria)

    def _setup(self, editor: Editor, observations: list[Observation]) -> FitSetup:
        given = {
            int(match[1]): each.as_dumped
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
        return route_result(compared, found[0], found[0].steps != self.steps)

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
