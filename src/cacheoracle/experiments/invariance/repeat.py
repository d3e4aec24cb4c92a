"""Do three fresh processes give the same bits?"""

import json
from dataclasses import replace
from pathlib import Path

from cacheoracle.align.load import load
from cacheoracle.experiments.invariance.bench import Bench
from cacheoracle.experiments.invariance.checks import Checker
from cacheoracle.experiments.invariance.options import Options
from cacheoracle.files import read_json, write_text
from cacheoracle.formats.dump.files import write_dump
from cacheoracle.pin.settings import Settings
from cacheoracle.reference.child import child_main, run_child

PROCESSES = 3
_SETTINGS = "settings.json"


def run(bench: Bench, checker: Checker) -> None:
    write_text(bench.scratch / _SETTINGS, json.dumps(bench.settings.to_json(), default=str))
    dumps = []
    for number in range(1, PROCESSES + 1):
        run_child(__name__, bench.scratch, f"process-{number}")
        dumps.append(load(bench.scratch / f"process-{number}"))
    bench.provenance = dumps[0].provenance
    bench.notes += dumps[0].notes
    checker.facts["processes"] = PROCESSES
    for number, dump in enumerate(dumps[1:], 2):
        checker.compare(f"process {number} repeats process 1", dump, dumps[0], (f"process {number}", "process 1"))


def _one_process(scratch: str, name: str) -> None:
    bench = Bench(Settings.from_json(read_json(Path(scratch, _SETTINGS))), Options(), Path(scratch))
    dump = bench.plain_run()
    write_dump(replace(dump, notes=[*bench.notes, *dump.notes]), Path(scratch, name))


if __name__ == "__main__":
    child_main(_one_process)
