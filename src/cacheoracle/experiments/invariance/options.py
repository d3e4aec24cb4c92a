"""What a user can choose about the experiments, beside the settings of the model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cacheoracle.align.options import ReadOptions
from cacheoracle.judge.result import Criteria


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
