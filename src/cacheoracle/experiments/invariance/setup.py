"""What the experiments share: the model, loaded once and only if one of them needs it, and the prompt."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from cacheoracle.align.options import ReadOptions
from cacheoracle.errors import CacheOracleError
from cacheoracle.experiments.invariance.tokens import further, long_enough
from cacheoracle.judge.result import Criteria
from cacheoracle.judge.verdict import judge
from cacheoracle.pin.policies import RAW
from cacheoracle.pin.settings import Settings
from cacheoracle.reference.cache_run import CacheRun
from cacheoracle.reference.session import Reference, notes_on
from cacheoracle.tensors.dump import Dump
from cacheoracle.text import counted

DECODED = 2  # the steps after a run's subject, in which a hidden difference would come out


class UnusableError(CacheOracleError):
    """No experiment can run: the model or the prompt is at fault."""


@dataclass(frozen=True)
class Options:
    criteria: Criteria = field(default_factory=Criteria)
    drafts: int = 4  # the tokens of one forward, in `decode` and `rollback`
    requests: Sequence[list[int] | str] | None = None  # for `pack`; None makes them from the prompt
    engine: str | None = None  # a command template that `pack` runs in place of the reference
    timeout: float = 600.0  # seconds, for each run of that command
    runs: Path | None = None  # a folder of A1, A2, B and A3 that `pack` judges in place of running anything
    reading: ReadOptions = field(default_factory=ReadOptions)  # of the files of `engine` and `runs`
    keep: Path | None = None  # where to write the two sides of each experiment's first difference


@dataclass
class Setup:
    settings: Settings
    options: Options
    scratch: Path
    notes: list[str] = field(default_factory=list)
    provenance: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def reference(self) -> Reference:
        try:
            reference = Reference(
                self.settings, evaluate=self.options.engine is None
            )  # an engine needs only the tokenizer
            reference.empty_like_used()
        except CacheOracleError as error:
            raise UnusableError(str(error)) from error
        if self.options.engine is None:
            self.provenance = reference.provenance
            # The notes on policies are about what a dump holds, and here every capture is raw.
            self.notes += notes_on(replace(self.settings, policy=RAW, bank_policy=RAW), [])
        return reference

    @cached_property
    def prompt(self) -> list[int]:
        try:
            if self.options.engine is not None and self.settings.tokens:
                given = list(self.settings.tokens)
            else:
                given = self.reference.tokens
                self.reference.check_tokens(given)
        except CacheOracleError as error:
            raise UnusableError(str(error)) from error
        prompt = long_enough(given)
        if prompt != given:
            self.notes.append(f"A prompt of {counted(len(given), 'token')} is too short, so it became {prompt}.")
        return prompt

    @cached_property
    def decoded(self) -> list[int]:
        return further(self.prompt, DECODED)

    @cached_property
    def is_steady(self) -> bool:
        """This is true if the same run twice gives the same bits. If not, a difference proves nothing."""
        return judge(self.plain_run(), self.plain_run(), Criteria(explain=False)).passed

    def trial(self, cache: list[Any] | None = None, tokens: list[int] | None = None) -> CacheRun:
        return CacheRun(self.reference, cache, tokens or ())

    def prefilled(self) -> CacheRun:
        return self.trial().prefill(self.prompt)

    def plain_run(self) -> Dump:
        """Prefill and decode, with no capture before the end."""
        return self.prefilled().decode(self.decoded).capture().dump()
