"""Do three fresh processes give the same bits?"""

from dataclasses import replace
from pathlib import Path
from typing import Any

from cacheoracle.align.load import load
from cacheoracle.experiments.invariance.bench import Bench, Options
from cacheoracle.experiments.invariance.checks import Checker
from cacheoracle.formats.dump.files import write_dump
from cacheoracle.pin.settings import Settings
from cacheoracle.reference.child import run_child

PROCESSES = 3


def run(bench: Bench, checker: Checker) -> None:
    dumps = []
    for number in range(1, PROCESSES + 1):
        run_child(_one_process, bench.settings.to_json(), bench.scratch, f"process-{number}")
        dumps.append(load(bench.scratch / f"process-{number}"))
    bench.provenance = dumps[0].provenance
    bench.notes += dumps[0].notes
    checker.facts["processes"] = PROCESSES
    for number, dump in enumerate(dumps[1:], 2):
        checker.compare(f"process {number} repeats process 1", dump, dumps[0], (f"process {number}", "process 1"))


def _one_process(settings: dict[str, Any], scratch: str, name: str) -> None:
    bench = Bench(Settings.from_json(settings), Options(), Path(scratch))
    dump = bench.plain_run()
    write_dump(replace(dump, notes=[*bench.notes, *dump.notes]), Path(scratch, name))
