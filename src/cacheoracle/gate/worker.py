"""The part of a gate that loads a model, in a process of its own.

The gate can then stop it at its time limit and survive its crash, and its memory is free before the engine starts.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from cacheoracle.errors import CacheOracleError
from cacheoracle.files import read_json, write_text
from cacheoracle.gate.attempt import Attempt
from cacheoracle.pin.settings import Settings
from cacheoracle.report.document import to_json


def delegate(attempt: Attempt, task: str, settings: Settings, seconds: float | None, **arguments: Any) -> Any:
    job, answer = attempt.folder / "job.json", attempt.folder / "answer.json"
    write_text(job, json.dumps({"task": task, "settings": settings.to_json(), "arguments": arguments}))
    command = [sys.executable, "-P", "-m", "cacheoracle.gate.worker", str(job), str(answer)]
    if failure := attempt.execute(command, "reference", seconds):
        raise CacheOracleError(f"The reference {failure}.")
    reply = read_json(answer)
    if "error" in reply:
        raise CacheOracleError(reply["error"])
    return reply["result"]


def _oracle(settings: Settings, target: str, until: str, plan: str | None) -> None:
    from cacheoracle.formats.dump.files import write_dump
    from cacheoracle.pin.plan import Walk, read_plan
    from cacheoracle.reference.stages import prefill, run
    from cacheoracle.tensors.names import STAGES

    path = read_plan(Path(plan)) if plan else None if until == STAGES[0] else Walk(until=until)
    write_dump(prefill(settings) if path is None else run(settings, path), Path(target))


def _invariance(settings: Settings, names: list[str], tolerance: dict[str, Any]) -> dict[str, Any]:
    from cacheoracle.experiments.invariance import Options, run_invariance
    from cacheoracle.judge.criteria import make_criteria
    from cacheoracle.report.invariance import invariance_document, render_invariance

    result = run_invariance(settings, names, Options(criteria=make_criteria(**tolerance)))
    return {
        "completed": result.completed,
        "passed": result.passed,
        "verdict": result.verdict,
        "summary": result.summary,
        "experiments": {experiment.name: experiment.status for experiment in result.experiments},
        "provenance": result.provenance,
        "document": invariance_document(result),
        "text": click.unstyle(render_invariance(result)),
    }


TASKS: dict[str, Callable[..., Any]] = {"oracle": _oracle, "invariance": _invariance}


def main(job_path: str, answer_path: str) -> None:
    job = read_json(Path(job_path))
    try:
        reply = {"result": TASKS[job["task"]](Settings.from_json(job["settings"]), **job["arguments"])}
    except CacheOracleError as error:
        reply = {"error": str(error)}
    except ModuleNotFoundError as error:
        reply = {
            "error": f"The reference needs {error.name}. Install it, or commit a manifest and name it as `oracle`."
        }
    write_text(Path(answer_path), to_json(reply))


if __name__ == "__main__":
    main(*sys.argv[1:])
