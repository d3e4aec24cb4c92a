"""Records which code computed an oracle, so that a cached one goes stale when any of that code changes."""

import sys
from collections.abc import Iterable
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from cacheoracle.files import stamp_of

_executed: set[str] = set()


def watch_executed_files() -> None:
    """From now on, also remember code that runs without an import, such as a model's own file."""

    def remember(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "exec" and hasattr(arguments[0], "co_filename"):
            _executed.add(arguments[0].co_filename)

    sys.addaudithook(remember)


def code_that_ran(started_ns: int) -> dict[str, Any]:
    """Describe this process's code. A file that was written since `started_ns` may not be what ran."""
    modules = {name: vars(module) for name, module in list(sys.modules.items()) if hasattr(module, "__dict__")}
    files = {Path(name).absolute() for name in (*_executed, *(each.get("__file__") or "" for each in modules.values()))}
    for folder in modules.get("mlx", {}).get("__path__", ()):
        files.update(Path(folder).glob("lib/*"))  # the kernels
    stamps = {
        str(file): stamp_of(file) if file.stat().st_ctime_ns < started_ns else "" for file in files if file.is_file()
    }
    search = [str(Path(folder).absolute()) for folder in sys.path]
    return {
        "files": stamps,
        "search": search,
        "origins": _origins({name.partition(".")[0] for name in modules}, search),
    }


def is_current(code: dict[str, Any]) -> bool:
    """Return whether those files are unchanged, and whether each import would still find the same one."""
    PathFinder.invalidate_caches()
    unchanged = all(stamp_of(file) == stamp for file, stamp in code["files"].items())
    return unchanged and _origins(code["origins"], code["search"]) == code["origins"]


def _origins(packages: Iterable[str], search: list[str]) -> dict[str, str | None]:
    specs = {name: PathFinder.find_spec(name, search) for name in packages}
    return {name: spec.origin if spec else None for name, spec in specs.items()}
