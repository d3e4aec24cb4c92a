"""Do three fresh processes give the same bits?"""

from dataclasses import replace
from pathlib import Path
from typing import Any

from cacheoracle.align.load import load
from cacheoracle.experiments.invariance.checks import Checker
from cacheoracle.experiments.invariance.setup import Options, Setup
from cacheoracle.formats.dump.files import write_dump
from cacheoracle.pin.settings import Settings
from cacheoracle.reference.child import run_child

PROCESSES = 3


def run(setup: Setup, checker: Checker) -> None:
    dumps = []
    for number in range(1, PROCESSES + 1):
        run_child(_one_process, setup.settings.to_json(), setup.scratch, f"process-{number}")
        dumps.append(load(setup.scratch / f"process-{number}"))
    setup.provenance = dumps[0].provenance
    setup.notes += dumps[0].notes
    checker.facts["processes"] = PROCESSES
    for number, dump in enumerate(dumps[1:], 2):
        checker.compare(f"process {number} repeats process 1", dump, dumps[0], (f"process {number}", "process 1"))


def _one_process(settings: dict[str, Any], scratch: str, name: str) -> None:
    setup = Setup(Settings.from_json(settings), Options(), Path(scratch))
    dump = setup.plain_run()
    write_dump(replace(dump, notes=[*setup.notes, *dump.notes]), Path(scratch, name))
