"""How long the search may go on."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from cacheoracle.diagnose import thresholds
from cacheoracle.errors import CacheOracleError
from cacheoracle.reference.editing.editor import Editor

IsSpent = Callable[[], bool]


@dataclass(frozen=True)
class SearchBudget:
    """Without `seconds` it is counted in work, so that a verdict does not depend on the machine's load."""

    seconds: float | None = None

    def __post_init__(self) -> None:
        if self.seconds is not None and not 0 < self.seconds < math.inf:
            raise CacheOracleError(f"--budget is {self.seconds}. Give a number of seconds above 0.")

    @cached_property
    def started(self) -> float:
        """The clock starts with the search, and not with loading the model."""
        return time.monotonic()

    def limit(self, editor: Editor, part: float = 1) -> IsSpent:
        """Return what tells when this part of the rest of the budget is spent."""
        if self.seconds is not None:
            deadline = (now := time.monotonic()) + part * (self.started + self.seconds - now)
            return lambda: time.monotonic() >= deadline
        whole = max(thresholds.BUDGET, thresholds.BUDGET_FORWARDS * editor.forward_work)
        return after_work(editor, part * (whole - editor.work))

    def for_a_fainter_mistake(self, editor: Editor, can_be_found: bool) -> IsSpent:
        """Once the engine has failed, the search goes on if that is quick and of use, or the user gave the time."""
        if self.seconds is not None:
            return self.limit(editor)
        is_quick = editor.forward_work < thresholds.QUICK_FORWARD
        return after_work(editor, thresholds.ALLOWANCE if can_be_found and is_quick else 0)


def after_work(editor: Editor, work: float, earlier: IsSpent = lambda: False) -> IsSpent:
    most = editor.work + work
    return lambda: editor.work >= most or earlier()
