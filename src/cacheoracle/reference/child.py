"""Call one of our functions in a new process. Its arguments and its result travel as JSON files."""

import importlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cacheoracle.errors import CacheOracleError
from cacheoracle.files import read_json, write_text
from cacheoracle.pin.environment import users_environment


def run_child(function: Callable[..., Any], *arguments: Any, launch: Callable[[list[str]], None] | None = None) -> Any:
    """Return `function(*arguments)`, or raise its CacheOracleError here. A path arrives there as a string.

    `launch` runs the command line, and raises if the process fails. Pass your own for a time limit or a log.
    """
    with tempfile.TemporaryDirectory(prefix="cacheoracle-") as folder:
        write_text(Path(folder, "arguments.json"), json.dumps(arguments, default=str))
        (launch or _launch)([sys.executable, "-P", "-m", __name__, function.__module__, function.__name__, folder])
        reply = read_json(Path(folder, "reply.json"))
    if "error" in reply:
        raise CacheOracleError(reply["error"])
    return reply["result"]


def child_environment() -> dict[str, str]:
    """Return the user's environment with this process's import path. A child sets the pinned switches itself."""
    return users_environment() | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}


def _launch(command: list[str]) -> None:
    done = subprocess.run(command, env=child_environment(), stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if done.returncode:
        last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        ending = f"was killed by signal {-done.returncode}" if done.returncode < 0 else "failed"
        raise CacheOracleError(f"The new process {ending}: {last_line or 'it may have run out of memory.'}")


def _main(module: str, function: str, folder: str) -> None:
    arguments = read_json(Path(folder, "arguments.json"))
    try:
        reply = {"result": getattr(importlib.import_module(module), function)(*arguments)}
    except CacheOracleError as error:
        reply = {"error": str(error)}
    write_text(Path(folder, "reply.json"), json.dumps(reply))


if __name__ == "__main__":
    _main(*sys.argv[1:])
