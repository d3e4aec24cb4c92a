"""A full disk says nothing about the engine, so it gives status 2 and no receipt."""

import errno
import os
import resource
import sys

import pytest

from cacheoracle.files import write_text
from cacheoracle.gate import run


def in_this_process(attempt):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), "record.json")


def through_a_writer(attempt):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: in_this_process(attempt))
        write_text(attempt.folder / "record.json", "{}")


def in_the_worker(attempt):
    script = "import errno, os; raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))"
    raise run.CacheOracleError(f"The reference {attempt.execute([sys.executable, '-c', script], 'reference', None)}.")


@pytest.mark.parametrize("fail", [in_this_process, through_a_writer, in_the_worker])
def test_a_write_that_finds_no_room_is_an_error(project, monkeypatch, fail):
    project.parity("check = true")
    monkeypatch.setattr(run, "check_parity", lambda gate, attempt, oracles: fail(attempt))
    ran = project.cli("gate")
    assert (ran.status, ran.out, project.receipts()) == (2, "", [])
    assert "Free some space" in ran.err
    assert "Traceback" not in ran.err


def test_a_command_that_fails_on_a_full_disk_is_an_error(project):
    project.pin('[[gate]]\nname = "build"\ncommand = "false"\n')
    process = project.start(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000)))
    out, err = process.communicate()
    assert (process.returncode, out) == (2, "")
    assert "Free some space" in err


def test_a_command_that_only_mentions_a_full_disk_fails(project):
    project.pin('[[gate]]\nname = "tests"\ncommand = "echo No space left on device; false"\n')
    project.fails("status 1")
