import ctypes
import json
import os
import signal
from dataclasses import dataclass

import pytest
from hypothesis import settings

from cacheoracle.cli import execute

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# A background job starts with Ctrl-C ignored, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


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
