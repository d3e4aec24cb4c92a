import ctypes
import importlib.util
import json
import os
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

from cacheoracle.cli import execute

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# A background job starts with Ctrl-C ignored, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pytest_addoption(parser):
    parser.addoption("--emulate-gpu", action="store_true", help="Give MLX's default device a GPU's habits.")


def pytest_configure(config):
    if config.getoption("--emulate-gpu"):
        folder = Path(__file__).with_name("emulated_gpu")
        for name in ("PATH", "PYTHONPATH"):
            os.environ[name] = os.pathsep.join(filter(None, [str(folder), os.environ.get(name)]))
        os.environ["CACHEORACLE_DEVICE"] = "cuda"
        sys.path.insert(0, str(folder))
        if not any(type(finder).__name__ == "PatchOnImport" for finder in sys.meta_path):
            spec = importlib.util.spec_from_file_location("emulated_gpu", folder / "sitecustomize.py")
            spec.loader.exec_module(importlib.util.module_from_spec(spec))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Set MLX's switches, which belong to the process, before each test's fixtures run.

    A test that is marked `cpu` runs there, with its children.
    """
    with pytest.MonkeyPatch.context() as patch:
        if item.get_closest_marker("cpu"):
            patch.setenv("CACHEORACLE_DEVICE", "cpu")
        if "mlx.core" in sys.modules:
            from cacheoracle.reference.mlx.arrays import choose_device

            choose_device(None)
            sys.modules["mlx.core"].enable_compile()
        return (yield)


@dataclass
class Ran:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command in this process, in an empty working folder. A crash fails the test."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CACHEORACLE_DEBUG", "1")

    def call(*arguments):
        capsys.readouterr()
        status = execute([str(argument) for argument in arguments])
        return Ran(status, *capsys.readouterr())

    return call


@pytest.fixture(scope="session")
def smollm2():
    """The folder of the real model, for tests marked `weights`."""
    from huggingface_hub import snapshot_download

    return snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.safetensors", "*.txt"])


@pytest.fixture
def obeying_permissions():
    """A `preexec_fn` after which even root's child cannot write to a read-only folder."""
    libc, drop_capability, override_permissions = ctypes.CDLL(None), 24, 1
    return (lambda: libc.prctl(drop_capability, override_permissions, 0, 0, 0)) if os.geteuid() == 0 else None
