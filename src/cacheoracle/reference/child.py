"""Running one of our modules in a new process that can import whatever this one can."""

import os
import subprocess
import sys
from collections.abc import Callable

from cacheoracle.errors import CacheOracleError
from cacheoracle.pin.environment import users_environment


def run_child(module: str, *arguments: object) -> None:
    """The child sets the pinned switches itself. Its last words become the error if it fails."""
    environment = users_environment() | {"PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path)}  # noqa: PTH100
    command = [sys.executable, "-P", "-m", module, *map(str, arguments)]
    done = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if done.returncode:
        words = done.stderr.decode(errors="replace").strip()
        reason = words.rpartition("\nError: " if "\nError: " in f"\n{words}" else "\n")[2].removeprefix("Error: ")
        ending = f"was killed by signal {-done.returncode}" if done.returncode < 0 else "failed"
        raise CacheOracleError(f"The new process {ending}: {reason or 'it may have run out of memory.'}")


def child_main(work: Callable[..., None]) -> None:
    """Call `work` with the command line's arguments, and fail in the way that `run_child` expects."""
    try:
        work(*sys.argv[1:])
    except CacheOracleError as error:
        sys.exit(f"Error: {error}")
