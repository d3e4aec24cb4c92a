"""Name a mistake from nothing but the tokens that the engine generated greedily.

The reference reads those tokens too. If it makes the engine's mistake, each is its own first choice, or nearly so.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from cacheoracle.causes import kinds
from cacheoracle.check import thresholds
from cacheoracle.check.noise import noise_edits
from cacheoracle.check.parameters import best_whole_number, round_value
from cacheoracle.mistakes.mistake import Mistake, kinds_of_layers
from cacheoracle.progress import progress
from cacheoracle.reference.editing.editor import CannotRun, Editor
from cacheoracle.reference.editing.forward import Edit, Recording, Run
from cacheoracle.reference.editing.operations import Attention, causal_mask
from cacheoracle.reference.editing.structure import LOGITS
from cacheoracle.tensors.dtypes import Array, DType

_NOISE_RUNS = 2
_LEADING_TOKENS = 16  # the noise that matters is that of the likeliest tokens
_REFINED = 4  # so many of the best mistakes get their parameter and their layer searched
_BUDGET = 1500  # runs of one layer, in the search for mistakes in single layers


@dataclass(frozen=True, eq=False)
class Score:
    mistake: Mistake | None
    gaps: Array  # how far each generated token's logit lies under the largest, at the correct model's scale

    @property
    def total(self) -> float:
        return float(self.gaps.sum())


@dataclass(eq=False)
class GeneratedSearch:
    editor: Editor  # on the prompt, and all generated tokens but the last
    generated: Sequence[int]
    dtype: DType
    decode: Callable[[list[int]], str] | None = None  # given where the tokens were cut from text
    scores: dict[Mistake, Score] = field(default_factory=dict)  # the best of each mistake in the catalogue

    def __post_init__(self) -> None:
        self.count = len(self.generated)  # of the tokens that are known to be the engine's own
        self._run = Run(logit_rows=len(self.generated))
        self._baseline = self.editor.run(self._run)
        self._spread = self._baseline.arrays["logits"][0].std(-1)
        self.lead = thresholds.LEAD_SPREADS * float(self._spread.mean())
        self.plain = self._score(None)
        self.refused = self.refusals(self.plain)

    def run(self, templates: Sequence[Mistake]) -> Score | None:
        """Return the mistake that gives these tokens, if one does and no other comes near."""
        if not self._convicts():
            return None
        templates = [each for each in templates if list(each.sites) != [LOGITS]]  # these keep the order of the logits
        with progress("Trying each mistake", len(templates)) as advance:
            for template in templates:
                self.scores[template] = self._score(template)
                advance(1)
        self._end_at_other_cut()
        if not self._fits(self.ranked[0]) or self.ranked[0].mistake.parameter:  # type: ignore[union-attr]
            self._search_parameters()
        if not self._fits(self.ranked[0]):
            self._search_layers()
        best = self.ranked[0]
        return best if self._fits(best) and not self.rivals(best) else None

    @property
    def ranked(self) -> list[Score]:
        """Among mistakes that fit about as well, one with no parameter goes first, and then the catalogue's order."""
        least = min(score.total for score in self.scores.values())
        return sorted(
            self.scores.values(),
            key=lambda score: (
                max(score.total, least + self.lead / 25),
                bool(score.mistake and score.mistake.parameter),
            ),
        )

    def is_far_behind(self, score: Score, best: Score) -> bool:
        return score.total >= max(thresholds.LEAD_FACTOR * best.total, best.total + self.lead)

    def rivals(self, best: Score) -> list[Score]:
        """Return the explanations of another kind that are not far enough behind."""
        others = [
            score for score in self.ranked if score.mistake and best.mistake and score.mistake.id != best.mistake.id
        ]
        return [score for score in (self.plain, *others) if not self.is_far_behind(score, best)]

    def refusals(self, score: Score) -> Array:
        """Return which tokens lie further under the first choice than rounding can explain."""
        plain = self._logits(score.mistake)
        leading = np.argpartition(plain, -min(_LEADING_TOKENS, plain.shape[-1]), -1)[:, -_LEADING_TOKENS:]
        noise = np.zeros(len(plain))
        for seed in range(_NOISE_RUNS):
            noise += np.take_along_axis(self._logits(score.mistake, seed) - plain, leading, -1).var(-1) / _NOISE_RUNS
        return np.asarray(
            score.gaps > thresholds.TOKEN_GAP * np.sqrt(np.maximum(noise, np.median(noise)))[: self.count]
        )

    def _convicts(self) -> bool:
        """A text that repeats itself shows no more than its first round does."""
        pairs = zip([-1, *self.generated], self.generated, self.refused, strict=False)
        return len({(before, token) for before, token, refused in pairs if refused}) >= thresholds.CONVICTING_TOKENS

    def _fits(self, score: Score) -> bool:
        return self._convicts() and self.is_far_behind(self.plain, score) and not self.refusals(score).any()

    def _end_at_other_cut(self) -> None:
        """Text can be cut into tokens in several ways. What follows a cut that is not the engine's is no evidence.

        Such a cut shows where the best mistake prefers another token that the text also goes on with.
        """
        best = self.ranked[0]
        if self.decode is None or not np.isfinite(best.total):
            return
        for at, choice in enumerate(self._logits(best.mistake).argmax(-1).tolist()):
            rest = list(self.generated[at:])
            if choice != rest[0] and (piece := self.decode([choice])) and self.decode(rest).startswith(piece):
                self.count, self.refused = at, self.refused[:at]
                self.plain = replace(self.plain, gaps=self.plain.gaps[:at])
                self.scores = {each: replace(score, gaps=score.gaps[:at]) for each, score in self.scores.items()}
                return

    def _search_parameters(self) -> None:
        fitted = [template for template in self.scores if template.parameter]
        with progress("Trying other parameters", len(fitted)) as advance:
            for template in fitted:
                for value in template.parameter.guesses[1:4]:  # type: ignore[union-attr]
                    self._offer(template, template.with_value(value))
                advance(1)
            for template in sorted(fitted, key=lambda each: self.scores[each].total)[:_REFINED]:
                self._refine(template)

    def _refine(self, template: Mistake) -> None:
        parameter, start = template.parameter, self.scores[template].mistake
        assert parameter and start and start.value is not None
        for value in parameter.guesses[4:]:
            self._offer(template, start.with_value(value))
        first = float(self.scores[template].mistake.value)  # type: ignore[union-attr,arg-type]
        totals: dict[int, float] = {}

        def total(place: int) -> float:
            if place not in totals:
                value = place if parameter.bounds else round_value(parameter, first * 1.01**place, 0, 0.02)
                totals[place] = self._offer(template, start.with_value(value)).total
            return totals[place]

        best_whole_number(total, round(first) if parameter.bounds else 0, parameter.bounds or (-500, 500))

    def _search_layers(self) -> None:
        structure, budget = self.editor.structure, _BUDGET
        templates = [each for each in self.scores if each.by_layer and len(each.layers) > 1 and not each.parameter]
        with progress("Trying mistakes in some layers", _BUDGET) as advance:
            for template in sorted(templates, key=lambda each: self.scores[each].total):
                for layers in (
                    [*kinds_of_layers(structure), *([layer] for layer in template.layers)] if budget > 0 else ()
                ):
                    if (mistake := template.in_layers(layers)).layers not in ([], template.layers):
                        self._offer(template, mistake)
                        budget -= (cost := len(structure.steps) - mistake.first_step(structure))
                        advance(cost)

    def _offer(self, template: Mistake, mistake: Mistake) -> Score:
        score = self._score(mistake)
        self.scores[template] = min(self.scores[template], score, key=lambda each: each.total)
        return score

    def _score(self, mistake: Mistake | None) -> Score:
        try:
            logits = self._logits(mistake)
        except CannotRun:
            return Score(mistake, np.full(self.count, np.inf))
        gaps = logits.max(-1) - logits[np.arange(len(logits)), self.generated]
        return Score(mistake, np.where(np.isfinite(gaps), gaps, np.inf)[: self.count])

    def _without_later_tokens(self, attention: Attention) -> Attention:
        """The engine could not see a token before it generated it. A model that can will copy it, and fit any text."""
        rows, keys = attention.queries.shape[2], attention.keys.shape[2]
        in_prompt = np.arange(keys) <= keys - len(self.generated)
        return replace(attention, visible=attention.visible & (causal_mask(rows, keys) | in_prompt))

    def _logits(self, mistake: Mistake | None, noise_seed: int | None = None) -> Array:
        """Each row is scaled to the correct model's spread, or a mistake that flattens it would fit any token."""
        run, structure = self._run, self.editor.structure
        if mistake:
            run = replace(
                run, edits=mistake.edits(noise_seed is not None), changes=[mistake.config] if mistake.config else []
            )
        if mistake and mistake.id == kinds.ATTENTION_MASK:
            run = replace(run, edits=[*run.edits, Edit(structure.find(Attention), self._without_later_tokens)])
        if noise_seed is not None:
            run = replace(
                run, edits=[*run.edits, *noise_edits(structure, [], self.dtype, noise_seed)], dtype=self.dtype
            )
        elif mistake:
            run = replace(run, resume=self._baseline, start=mistake.first_step(structure))
        recording: Recording = self._baseline if run is self._run else self.editor.run(run)
        logits = recording.arrays["logits"][0]
        with np.errstate(all="ignore"):
            return np.asarray(logits * (self._spread / logits.std(-1))[:, None])
