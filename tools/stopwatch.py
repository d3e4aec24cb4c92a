"""Wall time, CPU time and peak memory of whole processes."""

import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

# A child inherits its parent's peak memory, so each command is started from a process that has next to none.
_LAUNCHER = """
import json, os, subprocess, sys, time
start = time.perf_counter()
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.PIPE)
output = child.stdout.read()
_, status, usage = os.wait4(child.pid, 0)
seconds = time.perf_counter() - start
mebibytes = usage.ru_maxrss / (1 << 20 if sys.platform == "darwin" else 1 << 10)
cpu_seconds = usage.ru_utime + usage.ru_stime
print(json.dumps([seconds, mebibytes, cpu_seconds, os.waitstatus_to_exitcode(status), output.decode(errors="replace")]))
"""


class Command(NamedTuple):
    arguments: Sequence[object]
    status: int = 0  # with `mentions`, what a right answer looks like: a wrong one is not timed
    mentions: str = ""


class Cost(NamedTuple):
    seconds: float
    mebibytes: float
    cpu_seconds: float


def cost_of(command: Command) -> Cost:
    launch = [sys.executable, "-S", "-c", _LAUNCHER, *map(str, command.arguments)]
    ran = subprocess.run(launch, capture_output=True, text=True, check=True)
    seconds, mebibytes, cpu_seconds, status, output = json.loads(ran.stdout)
    if status != command.status or command.mentions not in output:
        sys.exit(f"{launch[4:]} gave status {status} and:\n{output[:2000]}{ran.stderr[-2000:]}")
    return Cost(seconds, mebibytes, cpu_seconds)


def side_by_side(*commands: Command, rounds: int = 5) -> list[Cost]:
    """Median times and the largest peaks, over rounds that take the commands in turn, after one to warm the caches."""
    measured = [[cost_of(command) for command in commands] for _ in range(rounds + 1)][1:]
    return [
        Cost(
            statistics.median(cost.seconds for cost in costs),
            max(cost.mebibytes for cost in costs),
            statistics.median(cost.cpu_seconds for cost in costs),
        )
        for costs in zip(*measured, strict=True)
    ]


@contextmanager
def busy_cores() -> Iterator[int]:
    """Keep one spinning process on each core, and yield their number. Each also stops if this process dies."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    spin = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(100_000))"
    spinners = [subprocess.Popen([sys.executable, "-S", "-c", spin]) for _ in range(count)]
    try:
        yield count
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()
