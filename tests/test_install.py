"""The package as users get it: from a wheel and from a git URL, in new environments outside the checkout."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.install


def run(*arguments, status=0, cwd=None):
    ran = subprocess.run(list(map(str, arguments)), cwd=cwd, capture_output=True, text=True)
    assert ran.returncode == status, ran.stdout + ran.stderr
    return ran


def installed(folder, source):
    run(sys.executable, "-m", "venv", folder)
    run(folder / "bin/pip", "install", "--quiet", "-c", ROOT / "constraints.txt", source)
    return folder / "bin/cacheoracle"


def main_job(command, folder):
    run(command, "prefill", "--layer", 35, "--dump", cwd=folder)
    run(command, "prefill", "--layer", 35, "--dump", "engine", "--export", "f32", cwd=folder)
    (folder / "engine/f32").rename(folder / "native")
    assert run(command, "diff", "native/", "oracle/", cwd=folder).stdout.startswith("IDENTICAL")


def test_from_a_wheel_and_then_without_mlx(tmp_path):
    run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", ROOT)
    command = installed(tmp_path / "env", next((tmp_path / "dist").glob("*.whl")))
    main_job(command, tmp_path)
    run(command, "init", "--writer", "c", cwd=tmp_path)

    run(tmp_path / "env/bin/pip", "uninstall", "--yes", "mlx", "mlx-cpu", "mlx-metal", "mlx-lm")
    keys = tmp_path / "native/cold-prefill-key35.f32"
    keys.write_bytes(b"\1" + keys.read_bytes()[1:])
    assert (
        "layers.35.keys" in run(command, "diff", "native", "oracle", "--html", "x.html", cwd=tmp_path, status=1).stdout
    )
    assert "layers.35.keys" in (tmp_path / "x.html").read_text()
    run(command, "inspect", "oracle", cwd=tmp_path)
    run(command, "verify", "oracle", cwd=tmp_path)
    assert "not installed" in run(command, "prefill", cwd=tmp_path, status=2).stderr


def test_from_a_git_url(tmp_path):
    main_job(installed(tmp_path / "env", f"git+{ROOT.as_uri()}"), tmp_path)
