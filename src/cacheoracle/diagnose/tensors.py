"""Judge the engine's tensors: locate the first fault, search for its cause, and give the verdict."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache, partial

import numpy as np

from cacheoracle.causes import kinds
from cacheoracle.causes.findings import Cause, Explanation
from cacheoracle.diagnose import suspects, thresholds, unknown, wording
from cacheoracle.diagnose.budget import SearchBudget
from cacheoracle.diagnose.candidates import LeadBatch, Scopes
from cacheoracle.diagnose.control import require_a_fair_test
from cacheoracle.diagnose.derived import Derived
from cacheoracle.diagnose.estimate import is_bad, ratio
from cacheoracle.diagnose.finalists import Finding
from cacheoracle.diagnose.fit import Score
from cacheoracle.diagnose.layer_screen import LayerScreen
from cacheoracle.diagnose.result import CheckResult, Suspect, TensorError, TensorEvidence
from cacheoracle.diagnose.search import Search
from cacheoracle.diagnose.tensor_fit import TensorFit
from cacheoracle.diagnose.tensor_map import damaged_rows
from cacheoracle.errors import CacheOracleError
from cacheoracle.judge.weak_pass import weak_pass_error
from cacheoracle.mistakes.catalogue import catalogue
from cacheoracle.mistakes.mistake import STEP_GROUPS, Mistake, Model, StepGroup
from cacheoracle.tensors.config import ModelConfig
from cacheoracle.tensors.dtypes import FLOAT32
from cacheoracle.tensors.names import STAGES, TensorKey
from cacheoracle.text import counted, percent, some

_NO_ROUNDING = 0.3  # if one change of the model accounts for this share of an error, that is not rounding
_VISIBLE = 0.01  # the ratio of an effect from which a tensor counts as showing it


class TensorCheck:
    def __init__(self, compared: CheckResult, plain: TensorFit, budget: SearchBudget, trace_command: str) -> None:
        """`compared` is what the two dumps show alone."""
        self.compared, self.plain, self.budget, self.trace_command = compared, plain, budget, trace_command
        self.structure = plain.editor.structure
        vague = kinds.ROUNDING_NOISE, kinds.UNKNOWN
        named = [each for each in compared.causes if each.id not in vague and each.tensor != "next_tokens"]
        self.patterns = [each for each in named if kinds.KINDS[each.id].family == "upstream"]
        self.stored = [
            each for each in named if each not in self.patterns and (each.proof != "pattern" or plain.failed)
        ]
        # Enough fitted numbers can imitate rows that were lost or moved, so only one plain mistake may go before those.
        self.misplaced = any(
            each.id in kinds.OTHER_ROWS or kinds.KINDS[each.id].family == "layout" for each in self.stored
        )
        self.search = Search(plain, self._catalogue, budget, 1 if self.misplaced else thresholds.MOST_MISTAKES)
        self.further: Search[TensorFit] | None = None  # above the floor of a fault that nothing names
        self.quantized: Cause | None = None  # that fault, if it looks like quantized weights
        self.narrower: list[str] = []  # the hint that the engine computes in a narrower dtype
        self._data_flow = cache(suspects.data_flow)
        self._as_quantized = cache(unknown.as_quantized)

    def run(self, on_located: Callable[[CheckResult], None]) -> CheckResult:
        if self.plain.failed:
            on_located(self.result(finished=False))
        with closing(self.plain.setup.worker):
            self._search()
        result = self.result()
        is_vague = all((each.id, each.proof) == (kinds.UNKNOWN, "pattern") for each in result.causes)
        if is_vague and not self.search.doubtful and not self._has_other_fault():
            require_a_fair_test(self.plain)
        return result

    def _search(self) -> None:
        if self.plain.is_only_dumped_wrongly:
            return
        self.search.run()
        if self.search.fit.failed and not self.misplaced:
            shares = [each.share for each in self.search.round.near] if self.search.round else []
            has_a_direction = self.search.findings or max(shares, default=0) > _NO_ROUNDING
            self.narrower = [] if has_a_direction else unknown.precision_hints(self.plain)
            quantized = None if self.narrower else self._as_quantized(self.search.fit)
            self.quantized, raised = quantized or (None, self.search.fit.above_floor())
            if raised:
                self.further = Search(raised, self._catalogue, self.budget, 1)
                self.further.run()

    def result(self, finished: bool = True) -> CheckResult:
        """Mistakes that the reference was run with go before what the two dumps alone suggest."""
        search, compared, fit = self.search, self.compared, self.search.fit
        findings = [] if self.misplaced and fit.failed else search.findings
        clean = not fit.failed and not search.doubtful
        has_logits = any(each.name == "logits" for each in fit.observations)
        tried = wording.candidates(findings, search.round, has_logits, self._sharper_test())
        in_storing = any(clean or each.id not in kinds.HARMLESS for each in self.stored)
        if finished and not findings and (in_storing or (clean and self._has_other_fault())):
            return replace(self._in_storing(), candidates=tried)
        explained = [self._named(each, fit) for each in findings]
        places = list(map(self._place, findings))
        if not clean:
            more, others = self._unexplained(finished)
            explained, places = explained + more, places + others
        explained = wording.merged(explained)
        causes = [cause for cause, _ in explained]
        causes += [each for each in self.stored if each.id == kinds.METADATA and findings]
        causes += [wording.transposed_state(each) for each in self.plain.setup.transposed]
        places = places or [
            each
            for state in self.plain.setup.transposed
            for each in suspects.writer_of(state.name, self.structure, None)
        ]
        errors, passed = self._tensor_errors(), False
        if not causes and finished:
            causes, passed = [self._noise_cause(errors)], compared.criteria.accept_noise or compared.passed
            self._require_a_sharp_test(causes[0], passed)
        floors: dict[tuple[str | None, str], float] = {(each.stage, each.tensor): each.noise for each in errors}
        limits = {key: thresholds.BAD_TENSOR * noise for key, noise in floors.items()}
        return replace(
            compared,
            verdict="within-tolerance" if passed else "different",
            explanation=Explanation(causes, floors, self._notes() if finished else [], limits),
            candidates=tried,
            errors=errors,
            precision=fit.dtype.name,
            searched=True,
            evidence={cause.id: evidence for cause, evidence in explained if evidence},
            suspects=places[: suspects.MOST_SUSPECTS],
        )

    def _catalogue(self, fit: TensorFit) -> tuple[Sequence[Mistake], Scopes]:
        params = (each for cause in self.compared.causes for each in cause.params.items())
        guesses = {key: value for key, value in params if isinstance(value, int | float) and value}
        adapter, tokens, position = fit.editor.adapter, len(fit.editor.plan.tokens), fit.first_bad_position
        shows_keys = any(TensorKey.of(each.name).role == "keys" for each in fit.observations)
        shows_rows = fit.first_bad is not None and fit.first_bad.shows_start
        config = adapter.reference.runtime.config
        facts = fit.editor.with_config, tokens, fit.dtype, position, guesses, shows_keys, shows_rows
        mistakes = catalogue(Model(self.structure, ModelConfig(config), config, *facts))
        if fit.setup.approximation.weights:  # their rounding is noise by now
            mistakes = [each for each in mistakes if each.id != kinds.WEIGHT_PRECISION]
        if self.misplaced:
            mistakes = [each for each in mistakes if not each.parameter]
        stages = range((fit.clean_stage or 0) + 1, fit.horizon.stage + 1) if fit.failed else ()
        late = position if 1 < (position or 0) < tokens and fit.clean_stage is None and not self.misplaced else None
        groups = [each for each in STEP_GROUPS if each.first_stage in stages]
        batches = partial(self._batches, fit, groups if fit.clean_stage is not None else ())
        blocks = suspects.blocks_in(self._data_flow(fit)) if fit.failed and not self.misplaced else ()
        return mistakes, Scopes(late, groups, fit.clean_stage is not None, blocks, batches, LayerScreen(fit))

    def _batches(self, fit: TensorFit, groups: Sequence[StepGroup]) -> Iterable[LeadBatch]:
        """Changes are derived for a fault beyond the noise, which is neither one of storing nor quantized weights."""
        if not fit.failed or self.misplaced or fit.setup.floor is not None or self._as_quantized(fit):
            return ()
        fit.setup.worker.start()
        return Derived(fit, self._data_flow(fit), groups).batches(self._blocks(fit, (), True))

    def _place(self, finding: Finding) -> Suspect:
        fit, mistake = finding.fit, wording.where_it_acts(finding)
        place = suspects.place_of(mistake, self.structure, fit.score(finding.trial).share)
        if mistake.config and isinstance(fit, TensorFit) and (first := suspects.first_changed(fit, mistake)):
            layers = sorted({site.layer or 0 for site in self.structure.module_moments if site.path == first.path})
            return replace(place, module=first.path, layers=layers)
        return place

    def _named(self, finding: Finding, fit: TensorFit) -> wording.Explained:
        """Above a floor, the replay leaves more than noise, so the cause is not proven."""
        before, config = finding.fit, fit.editor.adapter.reference.runtime.config
        assert isinstance(before, TensorFit)
        if finding.mistake.id == kinds.UNKNOWN:
            return unknown.damage_cause(finding, before, fit)
        cause, shared = wording.described(finding, config, wording.tell_apart(finding))
        covered = [each for each in fit.observations if not fit.failed or each.moment <= max(before.horizon, fit.since)]
        shown = (each for each, error in finding.trial.errors.items() if ratio(before.errors[each] - error) > _VISIBLE)
        first, estimate = next(shown, fit.observations[-1]), before.estimate(finding.trial)
        evidence = TensorEvidence(
            **vars(shared),
            error_without=max(self.plain.relative_errors[each] for each in covered),
            noise=max(fit.noise[each].size for each in covered),
            estimate=estimate.value,
            standard_error=estimate.error,
        )
        cause = replace(
            cause, stage=first.stage, tensor=first.name, proof="fit" if fit is self.search.fit else "pattern"
        )
        return replace(cause, residual=max(fit.relative_errors[each] for each in covered)), evidence

    def _unexplained(self, finished: bool) -> tuple[list[wording.Explained], list[Suspect]]:
        """Return the fault that remains, and the larger one after it if there is one."""
        search, further = self.search, self.further
        if self.quantized and (not further or further.findings or not further.fit.failed):
            found = further.findings if further else []
            places = [*(suspects.place_of(each.mistake, self.structure) for each in found), Suspect(None, [])]
            return [(self.quantized, None), *(self._named(each, further.fit) for each in found if further)], places
        if self.quantized and further:
            places, hints = self._suspects(further, finished), unknown.near_miss_hints(further)
            left = unknown.unknown_cause(further.fit, "A fault lies above that. ", places, hints, self.trace_command)
            return [(self.quantized, None), left], places
        places = self._suspects(search, finished)
        start, hints = "A further fault remains. ", unknown.near_miss_hints(search)
        if not search.findings:
            start = "No mistake fits. "
            hints += [cause.summary for cause in self.patterns[:1] if not damaged_rows(search.fit)]
            hints += self.narrower
        named, later = [], []
        if further and further.findings:
            named = [self._named(each, further.fit) for each in further.findings]
            later = [suspects.place_of(each.mistake, self.structure) for each in further.findings]
        elif further and (jump := further.fit.first_bad):
            hints.append(f"A second fault follows: {jump.label} is {percent(search.fit.relative_errors[jump])} off.")
            later = self._suspects(further, finished)
        left = unknown.unknown_cause(search.fit, start if finished else "", places, hints, self.trace_command)
        return [left, *named], [*places[:1], *later[:1], *places[1:]]

    def _suspects(self, search: Search[TensorFit], finished: bool) -> list[Suspect]:
        fit = search.fit
        if fit.first_bad is None:
            return [suspects.place_of(search.doubtful.mistake, self.structure)] if search.doubtful else []
        tried, near = (search.round.tried, search.round.near) if search.round else ([], [])
        return unknown.with_shape(fit, suspects.with_nearest_changes(fit, self._blocks(fit, tried, finished), near))

    def _blocks(self, fit: TensorFit, tried: Sequence[tuple[Mistake, Score]], finished: bool) -> list[Suspect]:
        assert fit.first_bad
        found = suspects.ranked_suspects(fit, self._data_flow(fit), tried, finished)
        return found or suspects.writer_of(fit.first_bad.name, self.structure, fit.first_bad_position)

    def _in_storing(self) -> CheckResult:
        """Return what `diff` says, less what it suspects in tensors that are within the measured noise."""
        compared, errors = self.compared, self.plain.errors.items()
        clean = {(each.stage, each.name) for each, error in errors if not is_bad(error)}
        causes = [each for each in compared.causes if each in self.stored or (each.stage, each.tensor) not in clean]
        if causes and causes != compared.causes:
            compared = replace(compared, explanation=replace(compared.explanation, causes=causes, notes=[]))
        if any(each.id not in kinds.SLIGHT for each in self.stored):  # no tolerance excuses it
            compared = replace(compared, verdict="different")
        first = next(iter(self.stored or compared.causes), None)
        if first is None or (self.plain.failed and first.id == kinds.NON_FINITE):
            return replace(compared, suspects=self._suspects(self.search, True)[: suspects.MOST_SUSPECTS])
        return replace(
            compared, suspects=suspects.writer_of(first.tensor, self.structure, first.params.get("position"))
        )

    def _tensor_errors(self) -> list[TensorError]:
        fit, plain = self.search.fit, self.plain.relative_errors
        explained = fit.relative_errors if fit.mistakes else {}
        return [
            TensorError(each.name, plain[each], explained.get(each), noise.size, each.stage)
            for each, noise in fit.noise.items()
        ]

    def _noise_cause(self, errors: list[TensorError]) -> Cause:
        worst = max(errors, key=lambda each: each.plain)
        summary = (
            f"The engine differs only by rounding. Its largest relative error is {percent(worst.plain)}, in "
            f"{worst.tensor}, and a correct {self.plain.dtype} run has {percent(worst.noise)}."
        )
        details = {"sensitivity": self.search.fit.hidden_error, "floor": "measured"}
        cause = Cause(kinds.ROUNDING_NOISE, "pattern", {}, worst.stage, worst.tensor, summary, details=details)
        return replace(cause, residual=worst.plain, flag="--tolerance noise")

    def _require_a_sharp_test(self, noise: Cause, passed: bool) -> None:
        if passed and self.search.round and (queue := self.search.round.queue):
            ids = some(list(dict.fromkeys(lead.mistake.id for lead in queue)), 8)
            raise CacheOracleError(
                "The budget ran out, so there is no verdict. Every tensor is within the noise, but "
                f"{counted(len(queue), 'mistake')} went untested, of these kinds: {ids}. Give a larger --budget."
            )
        most = self.compared.criteria.max_hidden
        if passed and not self.compared.passed and noise.details["sensitivity"] > most:
            ways = ["dump each layer's input too", "run the engine in a finer dtype with a cache that is not quantized"]
            raise weak_pass_error(noise, most, ways)

    def _sharper_test(self) -> str:
        if self.plain.dtype == FLOAT32:
            return "Use a longer prompt."
        return "Run the engine in float32 with TF32 off" + (
            "." if self.plain.setup.run.inputs else ", or dump each layer's input too."
        )

    def _notes(self) -> list[str]:
        search, notes = self.search, []
        if flips := search.fit.routing.followed:
            notes.append(f"Rounding decided {counted(flips, 'near tie')} of a top-k otherwise; the reference followed.")
        if search.findings and not search.fit.failed:
            notes.append("Check again after the fix: a mistake can hide a fainter one.")
        if failure := self.plain.setup.worker.failure:
            notes.append(f"No change of the model's source was tried. {failure}")
        if search.fit.failed and search.round and search.round.failure:
            notes.append(f"Some changes of the model's source could not be derived. {search.round.failure}")
        if search.fit.failed and search.round and (search.round.queue or search.round.has_underived):
            left = counted(len(search.round.queue), "candidate") if search.round.queue else "some derived changes"
            notes.append(f"The budget ran out with {left} untested. A larger --budget tries them.")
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
            if place in observed or key.name == "next_tokens":  # tokens are judged by the logits that chose them
                continue
            # A router's choice is right if it is the reference's with the near ties flipped.
            if not np.array_equal(found.pair.a.values(), fit.baseline.arrays.get(place, ())):
                return True
        return False
