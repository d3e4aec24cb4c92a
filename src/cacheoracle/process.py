"""Running a command under a time limit, so that nothing of it outlives its caller."""

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

GRACE_SECONDS = 2
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h

# The caller holds the other end of standard input. However it dies, the read ends, and the group with it.
# The watcher is forked twice, so that a command which waits for all its children does not wait for it.
_WATCHED = """
exec 3<&0 </dev/null
( (trap '' TERM; read -r _ <&3; kill -s KILL 0) >/dev/null 2>&1 & )
exec "$@" 3<&-
"""


def keep_freed_memory() -> None:
    """Tell glibc to keep freed arrays for reuse. Else a search spends much of its time in the kernel, mapping them."""
    import ctypes

    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(_TRIM_THRESHOLD, 1 << 28)
        set_option(_MMAP_THRESHOLD, 1 << 25)


def run_limited(
    arguments: Sequence[str], folder: Path, environment: Mapping[str, str], log: Path, seconds: float | None
) -> str | None:
    """Run in a process group of its own, with all output in `log`. Return how it failed, or None if it did not."""
    with log.open("ab") as stream:
        process = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHED, "cacheoracle", *arguments],
            cwd=folder,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=stream,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    with process:
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            return f"ran past its time limit of {seconds:g} s and was stopped"
        finally:
            _end_group(process)
    if status < 0:
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}" if status else None


def _end_group(process: subprocess.Popen[bytes]) -> None:
    """End the group even after a clean exit: a process left in the background could still change the dump."""
    try:
        if process.poll() is None:
            with suppress(ProcessLookupError, PermissionError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGTERM)
                process.wait(GRACE_SECONDS)
    finally:
        with suppress(ProcessLookupError, PermissionError):  # macOS gives the second for a group of zombies
            os.killpg(process.pid, signal.SIGKILL)


def end_of_log(log: Path, most_bytes: int) -> tuple[int, str]:
    """Return how many bytes were skipped, and the text after them."""
    with log.open("rb") as stream:
        skipped = stream.seek(max(0, log.stat().st_size - most_bytes))
        return skipped, stream.read(most_bytes).decode(errors="replace")


def output_of(*command: str, folder: Path | None = None, environment: Mapping[str, str] | None = None) -> str | None:
    """Return what a short command prints, or None if it is missing or fails."""
    try:
        ran = subprocess.run(command, cwd=folder, env=environment, capture_output=True, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return os.fsdecode(ran.stdout).rstrip("\n")
