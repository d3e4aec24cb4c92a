"""Kills, full disks and other accidents: a clear error or a right answer, and what was there stays intact."""

import fcntl
import json
import os
import pty
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from stopwatch import Command, cost_of

from cacheoracle import CacheOracleError, files
from cacheoracle.align.load import load
from cacheoracle.formats.dump.files import write_dump
from cacheoracle.tensors.dump import Dump, Tensor

COMMAND = [sys.executable, "-m", "cacheoracle"]

# Writes a dump of twos, and signals itself at the given operation on the file system.
WRITER = """
import os, sys, numpy as np
from pathlib import Path
from cacheoracle import CacheOracleError, files
from cacheoracle.align.load import load
from cacheoracle.formats.dump.files import write_dump
from cacheoracle.tensors.dump import Dump, Tensor
left, signal, fill = map(int, sys.argv[1:])
def count(event, arguments):
    global left
    if event in ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "fcntl.flock", "ctypes.dlsym"):
        left -= 1
        if left == 0:
            os.kill(os.getpid(), signal)
array = np.full((1, 2, 600, 8), fill, np.float32)
dump = Dump("new", [Tensor.of("layers.0.keys", array, stage=stage) for stage in ("cold", "warm")], "model", plan={})
sys.addaudithook(count)
write_dump(dump, Path("oracle"))
"""


def write(path, fill=1.0, name="layers.0.keys", shape=(1, 2, 600, 8), kind="model"):
    return write_dump(Dump("old", [Tensor.of(name, np.full(shape, fill, np.float32), stage="cold")], kind), Path(path))


def entries():
    return sorted(path.name for path in Path().iterdir())


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def fills(cli, folder):
    """The values in a dump, which must pass `verify`."""
    assert cli("verify", folder).status == 0
    return {float(value) for tensor in load(Path(folder)).tensors for value in np.unique(tensor.values())}


def spawn(*arguments, **options):
    return subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, check=False, **options)


def assert_clear_error(ran, *mentions):
    assert ran.returncode == 2
    assert "Traceback" not in ran.stderr
    assert all(text in ran.stderr for text in mentions), ran.stderr


@pytest.mark.slow
@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGINT])
def test_a_signal_at_any_step_of_a_dump_leaves_the_old_one_or_the_new_one(cli, sent):
    outcomes = []
    for step in range(1, 200):
        write("oracle")
        assert entries() == ["oracle"]  # this writer cleared the draft of the killed one
        ran = subprocess.run([sys.executable, "-c", WRITER, str(step), str(int(sent)), "2"], capture_output=True)
        outcomes.append(fills(cli, "oracle"))
        for draft in Path().glob(".oracle.*/*"):
            assert cli("verify", draft).status == 2 or fills(cli, draft) in ({1.0}, {2.0})
        if ran.returncode == 0:
            break
    assert ran.returncode == 0
    kept = outcomes.count({1.0})
    assert kept > 10
    assert outcomes == [{1.0}] * kept + [{2.0}] * (len(outcomes) - kept)


def test_runs_that_write_to_one_place_leave_one_whole_dump(cli):
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, "0", "0", fill]) for fill in "2345"]
    assert [writer.wait() for writer in writers] == [0] * 4
    assert len(fills(cli, "oracle")) == 1
    assert entries() == ["oracle"]


def test_a_dump_can_be_written_inside_a_folder_that_is_still_a_draft(cli):
    with files.whole_folder(Path("all"), lambda path: None) as draft:
        write(draft / "oracle")
    assert fills(cli, "all/oracle") == {1.0}


def test_a_lock_that_another_program_keeps_is_an_error_and_no_hang(cli, monkeypatch):
    monkeypatch.setattr(files, "_LOCK_SECONDS", 0.05)
    fcntl.flock(folder := os.open(".", os.O_RDONLY), fcntl.LOCK_EX)
    with pytest.raises(CacheOracleError, match="holds a lock"):
        write("oracle")
    os.close(folder)


def test_a_full_disk_leaves_the_old_dump(cli):
    write("oracle")
    before = contents(".")
    ran = spawn("prefill", "--dump", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)))
    assert_clear_error(ran, "cannot be written", "intact")
    assert ".partial" not in ran.stderr
    assert contents(".") == before


def test_a_read_only_folder_can_be_compared_but_not_written(cli, obeying_permissions):
    write("locked/oracle")
    write("native")
    for folder in ("locked/oracle", "locked"):
        Path(folder).chmod(0o555)
    assert spawn("diff", "native", "locked/oracle", preexec_fn=obeying_permissions).returncode == 0
    ran = spawn("prefill", "--dump", "locked/oracle", preexec_fn=obeying_permissions)
    assert_clear_error(ran, "locked/oracle cannot be written", "Permission denied")
    assert fills(cli, "locked/oracle") == {1.0}


@pytest.mark.parametrize("occupant", ["notes.txt", "manifest.json"])
def test_a_folder_that_is_not_a_dump_is_never_replaced(cli, occupant):
    Path("oracle").mkdir()
    Path("oracle", occupant).write_text("{}")
    ran = cli("prefill", "--dump")
    assert (ran.status, "is not a cacheoracle dump" in ran.err) == (2, True)
    assert contents("oracle") == {Path(occupant): b"{}"}


def test_a_closed_pipe_is_no_verdict(cli):
    write("a", 1.0), write("b", 2.0)
    reading, writing = os.pipe()
    os.close(reading)
    for options in ([], ["--json"], ["--coordinates", "/dev/stdout"]):
        ran = subprocess.run([*COMMAND, "diff", "a", "b", *options], stdout=writing, stderr=subprocess.PIPE)
        assert (ran.returncode, ran.stderr) == (141, b"")
    os.close(writing)


def sparse(path, size, last=b"\0"):
    with Path(path).open("wb") as stream:
        stream.seek(size - 1)
        stream.write(last)


def test_a_long_comparison_shows_progress_on_a_terminal_and_stops_at_ctrl_c(cli):
    for side in "ab":
        Path(side).mkdir()
        sparse(f"{side}/x.u8", 1 << 37)
    terminal, stderr = pty.openpty()
    arguments = [*COMMAND, "diff", "a", "b", "--shape", str(1 << 37), "--coordinates", "all.csv"]
    with subprocess.Popen(arguments, stderr=stderr, env=os.environ | {"TERM": "xterm"}) as child:
        os.close(stderr)
        shown = b""
        while b"Comparing" not in shown:
            shown += os.read(terminal, 4096)
        child.send_signal(signal.SIGINT)
        while b"Interrupted" not in shown:
            shown += os.read(terminal, 4096)
    os.close(terminal)
    assert child.returncode == 130
    assert b"Traceback" not in shown
    assert entries() == ["a", "b"]


@pytest.mark.slow
def test_a_tensor_of_more_than_two_to_the_31_elements_is_compared_silently_in_bounded_memory(cli):
    rows = (1 << 31) // 128 + 1
    for side, last in (("a", b"\1"), ("b", b"\0")):
        Path(side).mkdir()
        sparse(f"{side}/key0.u8", rows * 128, last)
    arguments = ["diff", "a", "b", "--shape", f"1,1,{rows},128", "--json"]
    ran = spawn(*arguments)
    assert (ran.returncode, ran.stderr) == (1, "")
    assert json.loads(ran.stdout)["first"]["index"] == [0, 0, rows - 1, 127]
    assert cost_of(Command([*COMMAND, *arguments], 1)).mebibytes < 256


def test_tensors_of_no_elements_are_stored_and_listed_but_pass_nothing(cli):
    write("empty", shape=(1, 2, 0, 8))
    assert cli("inspect", "empty").status == 0
    write("other", shape=(1, 2, 0, 8))
    ran = cli("diff", "empty", "other")
    assert (ran.status, "no element in common" in ran.err) == (2, True)


@pytest.mark.parametrize("target", ["../elsewhere/cold.safetensors", "{root}/elsewhere/cold.safetensors", "link"])
def test_a_manifest_cannot_point_outside_its_folder(cli, tmp_path, target):
    write("oracle"), write("elsewhere")
    Path("oracle/link").symlink_to("../elsewhere/cold.safetensors")
    manifest = json.loads(Path("oracle/manifest.json").read_text())
    manifest["stages"][0]["file"] = target.format(root=tmp_path)
    Path("oracle/manifest.json").write_text(json.dumps(manifest))
    for arguments in (["verify", "oracle"], ["inspect", "oracle"], ["diff", "elsewhere", "oracle"]):
        ran = cli(*arguments)
        assert (ran.status, "outside the dump's folder" in ran.err) == (2, True)


def test_names_stay_text_in_the_terminal_and_in_csv(cli):
    name = "=1+1 [bold]a b[/] <i>\x1b]0;title\x07\u202e,\n"
    write("a b\x1b[31m", 1.0, name, (2,)), write("c", 2.0, name, (2,))
    shown = cli("diff", "a b\x1b[31m", "c", "--coordinates", "all.csv").out + cli("inspect", "a b\x1b[31m").out
    assert "[bold]a b[/] <i>" in shown
    assert not set(shown) & set("\x1b\x07\u202e")
    table = Path("all.csv").read_text()
    assert not any(cell.lstrip('"').startswith("=") for line in table.splitlines() for cell in line.split(","))
    assert cli("diff", "a b\x1b[31m", "c", "--json").json["first"]["tensor"] == name
