"""Running the batches in a native engine, through a command template."""

import json
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp

from cacheoracle.align.options import ReadOptions
from cacheoracle.errors import CacheOracleError
from cacheoracle.experiments.invariance.pack.batches import Batch, Runs
from cacheoracle.experiments.invariance.pack.folders import read_folders
from cacheoracle.files import write_text
from cacheoracle.pin.environment import users_environment
from cacheoracle.process import end_of_log, run_limited

FORMAT, VERSION = "cacheoracle-batches", 1
_SHOWN_BYTES = 600
_PLACEHOLDER = re.compile(r"\{(batches|out)\}")


def parse_template(template: str) -> list[str]:
    try:
        words = shlex.split(template)
    except ValueError as error:
        raise CacheOracleError(f"The engine's command cannot be split into words: {error}. Check its quotes.") from None
    if not any("{batches}" in word for word in words):
        raise CacheOracleError(
            "The engine's command has no {batches}, so it cannot learn what to run. "
            "Write it like 'my-engine --batches {batches} --out {out}'."
        )
    return words


@dataclass(frozen=True)
class CommandEngine:
    words: list[str]
    scratch: Path
    timeout: float
    reading: ReadOptions

    def __call__(self, batches: Sequence[Batch]) -> Runs:
        place = Path(mkdtemp(dir=self.scratch))
        paths = {"batches": place / "batches.json", "out": place / "out"}
        folders = [folder for batch in batches for folder in batch.folders]
        for folder in folders:
            (paths["out"] / folder).mkdir(parents=True)
        write_text(paths["batches"], json.dumps(_document(batches, paths["out"])) + "\n")
        command = [_PLACEHOLDER.sub(lambda match: str(paths[match[1]]), word) for word in self.words]
        if failure := run_limited(command, Path.cwd(), users_environment(), place / "log.txt", self.timeout):
            words = " ".join(end_of_log(place / "log.txt", _SHOWN_BYTES)[1].split())
            ending = f"Its last output: {words}" if words else "It printed nothing."
            raise CacheOracleError(f"The engine {failure}. {ending}")
        if empty := next((folder for folder in folders if not any((paths["out"] / folder).iterdir())), None):
            raise CacheOracleError(
                f"The engine exited with status 0, but wrote nothing for {empty}. "
                'It must dump each request of each batch into the folder that "out" names.'
            )
        return read_folders(paths["out"], folders, self.reading)


def _document(batches: Sequence[Batch], out: Path) -> dict[str, object]:
    listed = [
        {
            "pad_token": batch.pad_token,
            "decoded": batch.decoded,
            "requests": [
                {"tokens": tokens, "out": str(out / folder)}
                for tokens, folder in zip(batch.requests, batch.folders, strict=True)
            ],
        }
        for batch in batches
    ]
    return {"format": FORMAT, "version": VERSION, "batches": listed}
