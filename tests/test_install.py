"""The package as users get it: from a wheel and from a git URL, in new environments outside the checkout."""

import subprocess
import sys

import pytest
from doc_examples import ROOT, run_examples

pytestmark = [pytest.mark.install, pytest.mark.cpu]
TORCH = "torch==2.13.0"  # the CPU build
SAVE_TORCH_CACHE = """
import torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained("model", dtype=torch.bfloat16)
torch.save(model(torch.tensor([[1, 2, 3, 4]])).past_key_values, "cache.pt")
"""


def run(*arguments, status=0, cwd=None):
    ran = subprocess.run(list(map(str, arguments)), cwd=cwd, capture_output=True, text=True)
    assert ran.returncode == status, ran.stdout + ran.stderr
    return ran


def install(folder, *requirements):
    if not folder.exists():
        run(sys.executable, "-m", "venv", folder)
    # Compiling all of PyTorch and transformers would take longer than the test.
    run(folder / "bin/pip", "install", "--quiet", "--no-compile", "-c", ROOT / "constraints.txt", *requirements)
    return folder / "bin/cacheoracle"


def both_jobs_with_transformers(command, folder):
    """Name the example port's bug, and prove transformers' own cache, which alone has its kernels."""
    python = command.with_name("python")
    reference = "--no-pin", "--model", "model", "--runtime", "transformers"
    run(python, "port.py", "model", "faulty", "--plant", "relu", cwd=folder)
    assert "uses ReLU" in run(command, "check", "faulty", *reference, cwd=folder, status=1).stdout
    run(command, "prefill", *reference, "--tokens", "1,2,3,4", "--dump", "torch-oracle", cwd=folder)
    run(python, "-c", SAVE_TORCH_CACHE, cwd=folder)
    assert run(command, "diff", "cache.pt", "torch-oracle", cwd=folder).stdout.startswith("IDENTICAL")


def both_jobs_without_and_with_torch(folder, url):
    """Return the command, and the folder in which the README's examples ran."""
    command, port = install(folder / "env", f"cacheoracle @ {url}"), folder / "tiny_port"
    run_examples("README.md", folder, command.parent)
    refused = run(command, "prefill", "--no-pin", "--model", "model", "--runtime", "transformers", cwd=port, status=2)
    assert "[torch]" in refused.stderr
    install(folder / "env", f"cacheoracle[torch] @ {url}", TORCH)
    both_jobs_with_transformers(command, port)
    return command, port


def test_from_a_wheel_and_then_without_mlx(tmp_path):
    run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", ROOT)
    command, port = both_jobs_without_and_with_torch(tmp_path, next((tmp_path / "dist").glob("*.whl")).as_uri())
    run(command, "init", "--writer", "c", cwd=port)

    run(command.with_name("pip"), "uninstall", "--yes", "mlx", "mlx-cpu", "mlx-metal", "mlx-lm", "torch")
    assert "layers.1.keys" in run(command, "diff", "faulty", "oracle", "--html", "x.html", cwd=port, status=1).stdout
    assert "layers.1.keys" in (port / "x.html").read_text()
    run(command, "inspect", "oracle", cwd=port)
    run(command, "verify", "oracle", cwd=port)
    assert "not installed" in run(command, "prefill", "--no-pin", cwd=port, status=2).stderr


def test_from_a_git_url(tmp_path):
    # In a named requirement, older versions of pip refuse a git URL that has no host.
    both_jobs_without_and_with_torch(tmp_path, ROOT.as_uri().replace("file://", "git+file://localhost"))
