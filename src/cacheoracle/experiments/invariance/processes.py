"""A child process that ends with everything it started."""

import os
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from tempfile import TemporaryFile

from cacheoracle.errors import CacheOracleError

_SHOWN_BYTES = 600


def run_process(command: Sequence[str], subject: str, timeout: float | None = None) -> None:
    """Raise unless it exits with 0 in time. Its output is shown only then, and never on our stdout."""
    with TemporaryFile() as log:
        try:
            child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)
        except OSError as error:
            raise CacheOracleError(f"{subject} cannot be started: {command[0]}: {error.strerror}. Check it.") from None
        try:
            status = child.wait(timeout)
            ending = f"exited with status {status}" if status >= 0 else f"was ended by signal {-status}"
        except subprocess.TimeoutExpired:
            status, ending = 1, f"was stopped after {timeout:g} s (--timeout allows more)"
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        if status:
            log.seek(max(0, log.seek(0, os.SEEK_END) - _SHOWN_BYTES))
            last_words = " ".join(log.read().decode(errors="replace").split())
            raise CacheOracleError(f"{subject} {ending}." + f" Its last output: {last_words}" * bool(last_words))
