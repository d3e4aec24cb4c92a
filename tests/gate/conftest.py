"""A project with a tiny Llama, whose "engine" copies out what a plain mlx-lm forward computed."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import pytest
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model
from tiny_models import tiny_model

from cacheoracle.gate import checks, oracles, worker

TOKENS = [1, 5, 9, 33, 70, 2, 18, 44, 90, 7, 64, 12]
REFERENCE = f'[reference]\nmodel = "./model"\ntokens = {TOKENS}\n'
PARITY = '[[gate]]\nname = "parity"\nengine = "cp made/* {out}"\ntensors = ["layers.*"]\n'


def plain_cache(folder):
    model, _ = load_model(folder)
    cache = make_prompt_cache(model)
    model(mx.array([TOKENS]), cache=cache)
    arrays = {
        f"layers.{layer}.{role}": getattr(entry, role)[:, :, : len(TOKENS)]
        for layer, entry in enumerate(cache)
        for role in ("keys", "values")
    }
    mx.eval(arrays)
    return arrays


class Project:
    REFERENCE, PARITY, TOKENS = REFERENCE, PARITY, TOKENS

    def __init__(self, root, cli):
        self.root, self.cli, self.loads = root, cli, 0

    def pin(self, text):
        (self.root / "cacheoracle.toml").write_text(text)

    def parity(self, extra="", reference="", engine="cp made/* {out}"):
        self.pin(f"{REFERENCE}{reference}\n{PARITY.replace('cp made/* {out}', engine)}{extra}\n")

    def use_model(self, family="llama", folder="model", made="made", **config):
        tiny_model(self.root / folder, family, **config)
        self.compute(folder, made)

    def compute(self, folder="model", made="made"):
        self.arrays = plain_cache(self.root / folder)
        self.save(made=made)

    def save(self, arrays=None, made="made"):
        (self.root / made).mkdir(exist_ok=True)
        mx.save_safetensors(str(self.root / made / "cold-prefill.safetensors"), arrays or self.arrays)

    def flip(self, name, index, mask=1):
        """Change bits of one element of what the engine writes. Returns its new and its old pattern."""
        bits = self.arrays[name].view(mx.uint16)
        before = bits[index].item()
        bits[index] = before ^ mask
        self.arrays[name] = bits.view(mx.bfloat16)
        self.save()
        return before ^ mask, before

    def gate(self, *arguments):
        """The exit status, and the last gate's entry in the receipt."""
        ran = self.cli("gate", "--json", *arguments)
        assert "receipt" in ran.json, ran.err
        self.receipt = json.loads(Path(ran.json["receipt"]).read_text())
        assert self.receipt["passed"] == (ran.status == 0)
        return ran.status, self.receipt["gates"][-1]

    def fails(self, *phrases):
        status, entry = self.gate()
        assert (status, entry["passed"]) == (1, False)
        for phrase in phrases:
            assert phrase in entry["summary"]
        return entry

    def passes(self, *arguments):
        status, entry = self.gate(*arguments)
        assert status == 0, entry["summary"]
        return entry

    def start(self, *arguments, **options):
        command = [sys.executable, "-m", "cacheoracle", "gate", *arguments]
        options["env"] = os.environ | {"CACHEORACLE_DEBUG": ""}
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)

    def git(self, *arguments, check=True):
        return subprocess.run(["git", *arguments], capture_output=True, text=True, check=check)

    def receipts(self):
        return sorted((self.root / "receipts").glob("*.json"))


@pytest.fixture
def project(cli, tmp_path, monkeypatch):
    """An empty project as the working folder, cut off from the surrounding CI run and git settings."""
    root = tmp_path / "my port"
    root.mkdir()
    monkeypatch.chdir(root)
    for name in [name for name in os.environ if name.startswith(("GIT_", "GITHUB_"))]:
        monkeypatch.delenv(name)
    (tmp_path / "gitconfig").write_text("[user]\nname = test\nemail = test@example.invalid\n")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setenv("CACHEORACLE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
    return Project(root, cli)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    folder = tiny_model(tmp_path_factory.mktemp("llama"))
    return folder, plain_cache(folder)


@pytest.fixture
def port(project, llama, monkeypatch):
    """With a model, a correct engine and a parity gate. The reference runs in this process, to save its imports."""

    def delegate(attempt, task, settings, seconds, **arguments):
        project.loads += 1
        return worker.TASKS[task](settings, **arguments)

    monkeypatch.setattr(oracles, "delegate", delegate)
    monkeypatch.setattr(checks, "delegate", delegate)
    shutil.copytree(llama[0], project.root / "model")
    project.arrays = {name: mx.array(array) for name, array in llama[1].items()}
    project.save()
    project.parity()
    return project
