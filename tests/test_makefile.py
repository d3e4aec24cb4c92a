"""`make env` on a machine whose first Python is too old. Small scripts stand in for the interpreters and for pip."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MAKE = shutil.which("make")
pytestmark = pytest.mark.skipif(MAKE is None, reason="needs make")
PYTHON = """#!/bin/sh
case "$1 $2" in
    "-m venv") mkdir -p .venv/bin; cp "$0" .venv/bin/python; touch .venv/bin/pip;;
    "-m pip") echo {minor} >> installs; test {minor} -ge 11 && test ! -e offline;;
    *) exec "{real}" -S -c "import sys; sys.version_info = (3, {minor}); $2";;
esac
"""


@pytest.fixture
def make(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, name)
    Path("bin").mkdir()
    for program in ("rm", "mkdir", "cp", "touch", "test", "echo"):
        Path("bin", program).symlink_to(shutil.which(program))
    install("python3", 9)
    variables = {"PATH": str(tmp_path / "bin")}
    return lambda *more: subprocess.run([MAKE, "env", *more], env=variables, capture_output=True, text=True)


def install(name, minor):
    Path("bin", name).write_text(PYTHON.format(minor=minor, real=sys.executable))
    Path("bin", name).chmod(0o755)


def test_a_fit_python_is_found_and_replaces_an_old_venv(make):
    subprocess.run(["bin/python3", "-m", "venv"], check=True)
    install("python3.12", 12)
    assert [make().returncode for _ in range(2)] == [0, 0]
    assert Path("installs").read_text() == "12\n"


def test_without_one_it_says_how_to_get_one(make):
    ran = make("PYTHON=python3")
    assert ran.returncode and "brew install python" in ran.stderr
    assert not Path(".venv").exists()


def test_a_new_venv_goes_if_pip_fails_and_a_working_one_stays(make):
    install("python3.12", 12)
    Path("offline").touch()
    assert make().returncode and not Path(".venv").exists()
    Path("offline").unlink()
    assert make().returncode == 0
    Path("offline").touch()
    Path(".venv/.installed").unlink()
    assert make().returncode and Path(".venv/bin/python").exists()
