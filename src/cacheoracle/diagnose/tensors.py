"""Judge the engine's tensors: measure the noise, locate the first fault, search for its cause, and give the verdict."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from cacheoracle.causes import kinds
from cacheoracle.causes.findings import Cause, Explanation
from cacheoracle.diagnose import suspects, thresholds, wording
from cacheoracle.diagnose.budget import Budget
from cacheoracle.diagnose.candidates import Scopes
from cacheoracle.diagnose.estimate import ratio
from cacheoracle.diagnose.observations import Observation
from cacheoracle.diagnose.queue import Finding
from cacheoracle.diagnose.result import CheckResult, Suspect, TensorError, TensorEvidence, Whereabouts
from cacheoracle.diagnose.search import Search
from cacheoracle.diagnose.tensor_fit import FitSetup, TensorFit
from cacheoracle.errors import CacheOracleError
from cacheoracle.judge.weak_pass import weak_pass_error
from cacheoracle.mistakes.catalogue import catalogue
from cacheoracle.mistakes.mistake import STEP_GROUPS, Mistake, Model
from cacheoracle.reference.editing.editor import Editor
from cacheoracle.reference.editing.operations import Site
from cacheoracle.reference.editing.run import Run
from cacheoracle.tensors.config import ModelConfig
from cacheoracle.tensors.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from cacheoracle.tensors.names import STAGES, TensorKey
from cacheoracle.text import counted, percent, ranges, some

_RESIDUAL = re.compile(r"layers\.([0-9]+)\.input")


def plain_fit(editor: Editor, observations: list[Observation], dtype: DType, run: Run) -> TensorFit:
    """Where the dump has each layer's input, that layer runs on it, so that the noise cannot pile up."""
    whole = (each for each in observations if each.axis is not None and len(each.native) == len(editor.plan.tokens))
    given = {
        each.moment.depth: each.as_dumped for each in whole if _RESIDUAL.fullmatch(each.name) and not each.moment.stage
    }
    columns = next((each.columns for each in observations if each.name == "logits"), np.zeros(1, int))
    run = replace(run, inputs=given, columns=columns)
    if dtype != FLOAT32 and dtype.name != editor.adapter.reference.provenance.get("dtype"):
        # An engine that computes in a narrow dtype may have cast the weights to it. That is noise, and known.
        first = [
            each
            for each in observations
            if each.moment[:2] <= (observations[0].moment.stage, observations[0].moment.depth + 1)
        ]

        def distance(run: Run) -> float:
            arrays = editor.run(replace(run, stop=max(each.moment for each in first))).arrays
            return sum(
                float(abs(each.native - each.rows(arrays)).mean() / (abs(each.native).mean() or 1)) for each in first
            )

        run = min((replace(run, rounding=dtype), run), key=distance)
    return TensorFit(FitSetup(editor, observations, dtype, run))


@dataclass(eq=False)
class TensorCheck:
    compared: CheckResult  # what the two dumps show alone
    plain: TensorFit
    budget: Budget
    trace_command: str
    further: Search[TensorFit] | None = None  # above the floor of a fault that nothing names
    _flows: dict[TensorFit, list[list[Site]]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        named = [each for each in self.compared.causes if each.id not in (kinds.ROUNDING_NOISE, kinds.UNKNOWN)]
        named = [each for each in named if each.tensor != "next_tokens"]
        self.patterns = [each for each in named if kinds.KINDS[each.id].family == "upstream"]
        self.stored = [
            each for each in named if each not in self.patterns and (each.proof != "pattern" or self.plain.failed)
        ]
        # Rows that were lost or moved can be imitated by enough fitted numbers, so only one plain mistake may go first.
        self.misplaced = any(
            each.id in kinds.OTHER_ROWS or kinds.KINDS[each.id].family == "layout" for each in self.stored
        )
        self.search = Search(
            self.plain, self._catalogue, self.budget, 1 if self.misplaced else thresholds.MOST_MISTAKES
        )

    def run(self, on_located: Callable[[CheckResult], None]) -> CheckResult:
        if self.plain.failed:
            on_located(self.result(finished=False))
        self.search.run()
        if self.search.fit.failed and not self.misplaced and (raised := self.search.fit.above_floor()):
            self.further = Search(raised, self._catalogue, self.budget, 1)
            self.further.run()
        return self.result()

    def result(self, finished: bool = True) -> CheckResult:
        """Mistakes that the reference was run with go before what the two dumps alone suggest."""
        search, compared, fit = self.search, self.compared, self.search.fit
        findings = [] if self.misplaced and fit.failed else search.findings
        clean = not fit.failed and not search.doubtful
        has_logits = any(each.name == "logits" for each in fit.observations)
        tried = wording.candidates(findings, search.round, has_logits, self._sharper_test())
        places = [
            suspects.place_of(each.mistake, fit.editor.structure, round(each.fit.score(each.trial).share, 2) or None)
            for each in findings
        ]
        if not findings and (self._has_other_fault() if clean else False) | any(
            clean or each.id not in kinds.HARMLESS for each in self.stored
        ):
            return replace(compared, candidates=tried, suspects=self._storage_suspects())
        explained = [self._named(each, fit) for each in findings]
        if not clean:
            left = self._suspects(search, finished)
            explained.append(self._unknown(left, finished))
            beyond = self.further.findings if self.further else []
            explained += [self._named(each, self.further.fit) for each in beyond if self.further]
            later = [suspects.place_of(each.mistake, fit.editor.structure) for each in beyond] or (
                self._suspects(self.further, finished) if self.further else []
            )
            places += [*left[:1], *later[:1], *left[1:]]
        explained = wording.merged(explained)
        causes = [cause for cause, _ in explained] + [
            each for each in self.stored if each.id == kinds.METADATA and findings
        ]
        errors, passed = self._tensor_errors(fit), False
        if not causes and finished:
            causes, passed = [self._noise_cause(errors)], compared.criteria.accept_noise or compared.passed
            self._require_a_sharp_test(causes[0], passed)
        floors = {(each.stage, each.tensor): each.noise for each in errors}
        limits = {key: thresholds.BAD_TENSOR * noise for key, noise in floors.items()}
        return replace(
            compared,
            verdict="within-tolerance" if passed else "different",
            explanation=Explanation(causes, floors, self._notes(finished), limits),  # type: ignore[arg-type]
            candidates=tried,
            errors=errors,
            precision=fit.dtype.name,
            searched=True,
            evidence={cause.id: evidence for cause, evidence in explained},
            suspects=places[: suspects.MOST_SUSPECTS],
        )

    def _catalogue(self, fit: TensorFit) -> tuple[Sequence[Mistake], Scopes]:
        params = (each for cause in self.compared.causes for each in cause.params.items())
        guesses = {key: value for key, value in params if isinstance(value, int | float) and value}
        editor, position = fit.editor, fit.first_bad_position
        config, shows_keys = (
            editor.adapter.reference.runtime.config,
            any(TensorKey.of(each.name).role == "keys" for each in fit.observations),
        )
        tokens = len(editor.plan.tokens)
        facts = editor.adapter.with_config, tokens, fit.dtype, position, guesses, shows_keys
        mistakes = catalogue(Model(editor.structure, ModelConfig(config), config, *facts))
        if self.misplaced:
            return [each for each in mistakes if not each.parameter], Scopes()
        groups = [
            each
            for each in STEP_GROUPS
            if fit.failed and (fit.clean_stage or 0) < each.first_stage <= fit.horizon.stage
        ]
        return mistakes, Scopes(
            position if 1 < (position or 0) < tokens and fit.clean_stage is None else None,
            groups,
            fit.clean_stage is not None,
        )

    def _named(self, finding: Finding, fit: TensorFit) -> wording.Explained:
        """Above a floor, the replay leaves more than noise, so the cause is not proven."""
        before = finding.fit
        assert isinstance(before, TensorFit)
        cause, shared = wording.described(
            finding, fit.editor.adapter.reference.runtime.config, wording.tell_apart(finding)
        )
        explained = [
            each for each in fit.observations if not fit.failed or each.moment <= max(before.horizon, fit.since)
        ]
        shown = (each for each, error in finding.trial.errors.items() if ratio(before.errors[each] - error) > 0.01)
        first, estimate = next(shown, fit.observations[-1]), before.estimate(finding.trial)
        without, noise = (
            max(map(self.plain.relative_errors.__getitem__, explained)),
            max(fit.noise[each].size for each in explained),
        )
        evidence = TensorEvidence(
            **vars(shared), error_without=without, noise=noise, estimate=estimate.value, standard_error=estimate.error
        )
        residual = max(map(fit.relative_errors.__getitem__, explained))
        proof = "fit" if fit.setup.floor is None else "pattern"
        return replace(cause, proof=proof, stage=first.stage, tensor=first.name, residual=residual), evidence  # type: ignore[arg-type]

    def _suspects(self, search: Search[TensorFit], finished: bool) -> list[Suspect]:
        fit = search.fit
        if not fit.failed:
            return [suspects.place_of(search.doubtful.mistake, fit.editor.structure)] if search.doubtful else []
        if fit not in self._flows:
            self._flows[fit] = suspects.data_flow(fit)
        found = suspects.ranked_suspects(fit, self._flows[fit], search.round.tried if search.round else (), finished)
        return found or suspects.writer_of(fit.first_bad.name, fit.editor.structure, fit.first_bad_position or None)  # type: ignore[union-attr]

    def _storage_suspects(self) -> list[Suspect]:
        first = next(iter(self.stored or self.compared.causes), None)
        if first is None or (self.plain.failed and first.id == kinds.NON_FINITE):
            return self._suspects(self.search, True)[: suspects.MOST_SUSPECTS]
        return suspects.writer_of(first.tensor, self.plain.editor.structure, first.params.get("position") or None)

    def _unknown(self, left: Sequence[Suspect], finished: bool) -> wording.Explained:
        search, fit, structure = self.search, self.search.fit, self.plain.editor.structure
        bad = fit.first_bad or max(fit.errors, key=lambda each: ratio(fit.errors[each]))
        earlier = fit.observations[: fit.observations.index(bad)] if fit.failed else []
        error, noise, position = fit.relative_errors[bad], fit.noise[bad].size, fit.first_bad_position
        summary = (
            ""
            if not finished
            else "A further fault remains. "
            if search.findings
            else "No mistake in the catalogue fits. "
        )
        if fit.failed:
            off = "not finite" if error > 1e6 else f"{percent(error)} off"
            summary += (
                f"{bad.label} is the first tensor beyond the noise: {off}, where rounding gives {percent(noise)}."
            )
        else:
            summary += (
                f"The error is small, {percent(error)} in {bad.label}, but it has a direction that rounding has not."
            )
        summary += f" Its rows before position {position} are clean." if position else ""
        hints = [cause.summary for cause in self.patterns[:1] if not search.findings]
        near = search.doubtful or (search.round and search.round.closest)
        if near and (near is search.doubtful or fit.score(near.trial).share > thresholds.HINT_SHARE):
            share = near.fit.score(near.trial).share
            how = f"{min(share, 0.99):.0%} of the error goes" if share else "The error shrinks"
            hints.append(
                f"{how} if the reference {wording.sentence(near.mistake, structure)}. That is near the fault, and is not the fault."
            )
        if self.further and not self.further.findings and (jump := self.further.fit.first_bad):
            hints.append(f"A second, larger fault follows: {jump.label} is {percent(fit.relative_errors[jump])} off.")
        hints += self._precision_hints() if finished and fit.failed and not search.findings else []
        between = [
            f"layers.{each.layers[0]}.{each.module}"
            if len(each.layers) == 1
            else f"{each.module} in {ranges('layer', each.layers)}"
            if each.layers
            else str(each.module)
            for each in left
            if each.module
        ]
        layers = sorted({layer for each in left[:1] for layer in each.layers})
        span = f" --layer {layers[0]}-{layers[-1]}" if layers[1:] else f" --layer {layers[0]}" if layers else ""
        advice = f"Run `{self.trace_command}{span} --dump trace` to see the tensors inside. Dump the same from your engine, and check again."
        cause = Cause(
            kinds.UNKNOWN,
            "pattern",
            {"position": position} if position else {},
            bad.stage,
            bad.name,
            summary,
            advice,
            error,
        )
        return cause, Whereabouts(bad.name, earlier[-1].label if earlier else None, between, hints)

    def _precision_hints(self) -> list[str]:
        """An engine may compute in a narrower dtype than its dump shows. Then all of its error looks like rounding."""
        plain, largest = self.plain, max(self.plain.relative_errors.values())
        for dtype in (FLOAT16, BFLOAT16):
            if dtype.epsilon > plain.dtype.epsilon and dtype.epsilon / 16 < largest < 16 * dtype.epsilon:
                other = plain_fit(plain.editor, plain.observations, dtype, plain.setup.run)
                if not other.failed and other.looks_rounded:
                    return [
                        f"The dump's values look like {plain.dtype}, but each row's error is that of {dtype}'s rounding. If the engine computes in {dtype}, pass --dtype {dtype}."
                    ]
        return []

    def _tensor_errors(self, fit: TensorFit) -> list[TensorError]:
        explained = fit.relative_errors if fit.mistakes else {}
        plain = self.plain.relative_errors
        return [
            TensorError(each.name, plain[each], explained.get(each), noise.size, each.stage)
            for each, noise in fit.noise.items()
        ]

    def _noise_cause(self, errors: list[TensorError]) -> Cause:
        worst = max(errors, key=lambda each: each.plain)
        # A fault and the noise add up to the error, so the fault is at most their sum.
        hidden = max(each.plain + each.noise for each in errors)
        summary = (
            f"The engine differs only by rounding. Its largest relative error is {percent(worst.plain)}, in "
            f"{worst.tensor}, and a correct {self.plain.dtype} run has {percent(worst.noise)}."
        )
        details = {"sensitivity": hidden, "floor": "measured"}
        return Cause(
            kinds.ROUNDING_NOISE,
            "pattern",
            {},
            worst.stage,
            worst.tensor,
            summary,
            "",
            worst.plain,
            "--tolerance noise",
            details,
        )

    def _require_a_sharp_test(self, noise: Cause, passed: bool) -> None:
        if (
            passed
            and self.search.round
            and (untested := list(dict.fromkeys(lead.mistake.id for lead in self.search.round.queue)))
        ):
            raise CacheOracleError(
                f"The budget ran out, so there is no verdict. Every tensor is within the noise, but "
                f"{counted(len(self.search.round.queue), 'mistake')} went untested, of these kinds: {some(untested, 8)}. Give a larger --budget."
            )
        most = self.compared.criteria.max_hidden
        if passed and not self.compared.passed and noise.details["sensitivity"] > most:
            ways = ["dump each layer's input too", "run the engine in a finer dtype with a cache that is not quantized"]
            raise weak_pass_error(noise, most, ways)

    def _sharper_test(self) -> str:
        if self.plain.dtype == FLOAT32:
            return "Use a longer prompt."
        return "Run the engine in float32" + (
            "." if self.plain.setup.run.inputs else ", or dump each layer's input too."
        )

    def _notes(self, finished: bool) -> list[str]:
        search, notes = self.search, []
        if flips := len(search.fit.routing.flips):
            notes.append(f"Rounding decided {counted(flips, 'near tie')} of a top-k otherwise; the reference followed.")
        if search.findings and not search.fit.failed and finished:
            notes.append("Check again after the fix: a mistake can hide a fainter one.")
        if finished and search.fit.failed and search.round and search.round.queue:
            notes.append(
                f"The budget ran out with {counted(len(search.round.queue), 'candidate')} untested. A larger --budget tries them."
            )
        return notes

    def _has_other_fault(self) -> bool:
        """Return whether something differs that no rounding can explain, or that the search did not see."""
        compared, fit = self.compared, self.search.fit
        if compared.state.differences or (compared.criteria.complete and compared.missing):
            return True
        observed = {each.place for each in fit.observations}
        for found in (outcome.comparison for outcome in compared.unequal):
            key, stage = found.pair.oracle.key, STAGES.index(found.pair.stage or STAGES[0])
            place = stage, key.name.removesuffix(f".{key.component}") if key.component else key.name
            if found.differing is None or found.pair.lengths:
                return True
            # A router's choice is right if it is the reference's with the near ties flipped. Tokens are judged later.
            if (
                place not in observed
                and key.name != "next_tokens"
                and (
                    found.pair.dtype.is_float
                    or not np.array_equal(found.pair.a.values(), fit.baseline.arrays.get(place, ()))
                )
            ):
                return True
        return False
