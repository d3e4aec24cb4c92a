"""The part of a gate that loads a model, in a process of its own.

The gate can then stop it at its time limit and survive its crash, and its memory is free before the engine starts.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from cacheoracle.errors import CacheOracleError
from cacheoracle.gate.attempt import Attempt
from cacheoracle.gate.code import code_that_ran, watch_executed_files
from cacheoracle.pin.settings import Settings
from cacheoracle.reference.child import run_child


def delegate(attempt: Attempt, task: str, settings: Settings, seconds: float | None, **arguments: Any) -> Any:
    def launch(command: list[str]) -> None:
        if failure := attempt.execute(command, "reference", seconds):
            raise CacheOracleError(f"The reference {failure}.")

    return run_child(_work, task, settings.to_json(), arguments, launch=launch)


def _oracle(settings: Settings, target: str, until: str, plan: str | None, started_ns: int) -> dict[str, Any]:
    """Write the oracle, and describe the code that computed it."""
    from cacheoracle.formats.dump.files import write_dump
    from cacheoracle.pin.plan import Walk, read_plan
    from cacheoracle.reference.stages import prefill, run
    from cacheoracle.tensors.names import STAGES

    path = read_plan(Path(plan)) if plan else None if until == STAGES[0] else Walk(until=until)
    write_dump(prefill(settings) if path is None else run(settings, path), Path(target))
    return code_that_ran(started_ns)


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


def _work(task: str, settings: dict[str, Any], arguments: dict[str, Any]) -> Any:
    watch_executed_files()
    try:
        return TASKS[task](Settings.from_json(settings), **arguments)
    except ModuleNotFoundError as error:
        way_out = "Install it, or commit a manifest and name it as `oracle`."
        raise CacheOracleError(f"The reference needs {error.name}. {way_out}") from None
