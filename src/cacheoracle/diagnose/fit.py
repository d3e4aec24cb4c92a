"""What the search needs from the evidence. Tensors and generated tokens differ only in how they score a mistake."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from cacheoracle.diagnose.estimate import Errors, Estimate
from cacheoracle.mistakes.mistake import Mistake
from cacheoracle.reference.editing.editor import Editor
from cacheoracle.reference.editing.structure import START, Moment
from cacheoracle.tensors.dtypes import DType


@dataclass(frozen=True, eq=False)
class Trial:
    """The result of one replay of the reference with a mistake."""

    mistake: Mistake
    loss: float  # how badly it fits
    errors: Errors = field(default_factory=dict)


@dataclass(frozen=True)
class Score:
    estimate: Estimate = field(default_factory=Estimate)
    evidence: float = 0.0  # the log odds for the mistake; 0 for one that is not worth a closer look
    share: float = 0.0  # of the squared error that it accounts for


class Fit(ABC):
    """The reference with some mistakes in it, held against what the engine gave."""

    editor: Editor
    dtype: DType  # in which the engine computes
    mistakes: tuple[Mistake, ...] = ()
    failed: bool  # some error is beyond the noise
    since: Moment = START  # the evidence is clean up to here
    horizon: Moment  # nothing later is needed to find the first mistake
    end: Moment
    needs_every_rival = False  # a mistake counts only if all others have been tried

    @abstractmethod
    def trial(self, mistake: Mistake, stop: Moment | None = None) -> Trial | None:
        """Replay one more mistake, as far as `stop`. Return None if the model cannot run so."""

    @abstractmethod
    def score(self, trial: Trial, extrapolate: bool = False) -> Score:
        """With `extrapolate`, the mistake's parameter is taken as still to be fitted."""

    @abstractmethod
    def refined(self, trial: Trial, stop: Moment) -> Trial:
        """Return the trial with the best value of a parameter that is no whole number."""

    @abstractmethod
    def accounts_for(self, trial: Trial) -> bool:
        """Return whether the trial is good enough to be named, if no other is better."""

    @abstractmethod
    def log_odds(self, trial: Trial, against: Trial) -> float: ...

    @abstractmethod
    def holds_up(self, trial: Trial, rivals: Sequence[Trial]) -> bool:
        """Return whether each half of the data shows the mistake on its own."""

    @abstractmethod
    def with_mistakes(self, mistakes: Sequence[Mistake]) -> Self:
        """Return the fit with these mistakes in place of its own, and with the noise measured again."""

    @abstractmethod
    def explains(self, earlier: Self) -> bool:
        """Return whether the mistakes that it has beyond the earlier fit leave only noise."""

    def share_beyond_size(self, trial: Trial) -> float | None:
        """Return the share of the error that a trial accounts for other than by shrinking the wrong tensors.

        Return None where that is no different from its plain share.
        """
        return None

    def leaves_room_for_a_mistake(self) -> bool:
        """Return whether enough error is left for the faintest mistake that could be confirmed."""
        return True

    def clearly_improves(self, earlier: Self) -> bool:
        """Return whether it cuts the earlier fit's error to a small part."""
        return True

    def screen(self, templates: Sequence[Mistake]) -> dict[tuple[Mistake, int | None], Score]:
        """Score mistakes without a replay, in all layers (None) and in each one, where that can be done."""
        return {}

    def stops(self, after: Moment) -> list[Moment]:
        """Return the ends of the layers after this moment at which a replay can be judged."""
        return [self.end] if after < self.end else []
