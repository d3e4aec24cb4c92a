"""Whatever ends a run, its processes end, earlier receipts stay intact, and no half of a receipt verifies."""

import ctypes
import fcntl
import itertools
import json
import os
import resource
import signal
import sys
import time
from pathlib import Path

import pytest

from cacheoracle.cli import execute

# The command and a child that ignores SIGTERM both hold a lock, which is free only once both are gone.
HOLDER = """
import fcntl, os, signal, sys, time
lock = open("held", "w")
fcntl.flock(lock, fcntl.LOCK_EX)
if os.fork() == 0:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    open("started", "w").close()
    time.sleep(120)
while not os.path.exists("started"):
    time.sleep(0.01)
time.sleep(float(sys.argv[1]))
"""


def gate(command, extra=""):
    return f'[[gate]]\nname = "g"\ncommand = "{command}"\n{extra}'


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def all_ended():
    with Path("held").open() as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True


def kept(project):
    return {path: path.read_bytes() for path in (project.root / "receipts").rglob("*") if path.is_file()}


@pytest.fixture
def earlier(project):
    """The files of one earlier receipt."""
    Path("holder.py").write_text(HOLDER)
    project.pin(gate("true"))
    project.passes()
    return kept(project)


@pytest.mark.parametrize(("seconds", "status"), [(120, 1), (0, 0)], ids=["time limit", "clean exit"])
def test_the_whole_process_group_ends(project, earlier, seconds, status):
    project.pin(gate(f"python -S holder.py {seconds}", "timeout = 2" if seconds else ""))
    found, entry = project.gate()
    assert (found, "time limit of 2 s" in entry["summary"]) == (status, bool(seconds))
    assert Path("started").exists()
    wait_for(all_ended)


def test_an_engine_has_a_time_limit(port):
    port.parity("timeout = 0.2", engine="cp made/* {out}; sleep 120")
    port.fails("time limit")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_ends_the_command_too_and_leaves_no_receipt(project, earlier, number):
    project.pin(gate("python -S holder.py 120"))
    process = project.start()
    wait_for(Path("started").exists)
    process.send_signal(number)
    out, err = process.communicate()
    assert (process.returncode, out) == (130 if number == signal.SIGINT else -number, "")
    assert ("Interrupted" in err, "Traceback" in err) == (number == signal.SIGINT, False)
    wait_for(all_ended)
    assert kept(project) == earlier
    project.pin(gate("true"))
    project.passes()


def run_until_killed(step):
    """Run the gates in a fork that is killed before its nth change to a file. True if it finished before that."""
    if child := os.fork():
        return not os.WIFSIGNALED(os.waitpid(child, 0)[1])
    steps = itertools.count()

    def watch(event, arguments):
        writes = event == "open" and isinstance(arguments[2], int) and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (writes or event in ("os.rename", "os.mkdir", "os.remove")) and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        sys.addaudithook(watch)
        execute(["gate"])
    finally:
        os._exit(0)


@pytest.mark.slow
def test_a_kill_at_any_step_leaves_only_whole_receipts(project, tmp_path):
    Path("made").mkdir()
    Path("oracle").mkdir()
    for folder in ("made", "oracle"):
        Path(folder, "x.f32").write_bytes(bytes(range(64)))
    project.pin(gate("true") + '[[gate]]\nname = "p"\nengine = "cp made/* {out}"\noracle = "oracle"')
    project.passes()
    earlier = kept(project)
    for step in itertools.count():
        finished = run_until_killed(step)
        assert earlier.items() <= kept(project).items()
        assert project.cli("verify", "receipts").status == 0
        assert len(project.receipts()) == 1 + finished
        if finished:
            break
    assert step > 15


@pytest.mark.parametrize("most_bytes", [1, 600])
def test_a_full_disk_is_an_error_and_no_pass(project, earlier, most_bytes):
    process = project.start(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, most_bytes)))
    out, err = process.communicate()
    assert (process.returncode, out) == (2, "")
    assert "cannot be written" in err
    assert kept(project) == earlier


def obey_permissions():
    """Root writes wherever it likes, unless it gives up that capability."""
    drop_capability, override_permissions = 24, 1
    if os.geteuid() == 0:
        assert ctypes.CDLL(None).prctl(drop_capability, override_permissions, 0, 0, 0) == 0


@pytest.mark.parametrize("folder", ["receipts", ".cacheoracle/runs"])
def test_a_read_only_folder_is_an_error_before_any_gate_runs(project, earlier, folder):
    project.pin(gate("touch ran"))
    Path(folder).chmod(0o555)
    process = project.start(preexec_fn=obey_permissions)
    _, err = process.communicate()
    Path(folder).chmod(0o755)
    assert (process.returncode, Path("ran").exists()) == (2, False)
    assert folder in err
    assert "Permission denied" in err
    assert kept(project) == earlier


def test_two_runs_at_once_take_turns(project):
    project.pin(gate("mkdir busy; sleep 0.5; rmdir busy"))
    processes = [project.start("--json") for _ in range(2)]
    results = [json.loads(process.communicate()[0]) for process in processes]
    assert [result["passed"] for result in results] == [True, True]
    assert len(project.cli("verify", "receipts", "--json").json["receipts"]) == 2


def test_only_the_end_of_a_long_log_is_kept(project):
    project.pin(gate("seq 1000000; printf '\\\\377'; false"))
    assert "1000000" in project.cli("gate").out
    assert sum(map(len, kept(project).values())) < 1.1 * 2**20
