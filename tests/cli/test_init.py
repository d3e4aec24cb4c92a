import os
import re
import tomllib
from pathlib import Path

import pytest
from tiny_models import tiny_model, write_tokenizer

from cacheoracle.pin.environment import apply_switches

FACTS = {"digest", "tokenizer", "token_ids", "mlx", "mlx-lm", "chip"}
PIN = Path("cacheoracle.toml")
GATES = '''# The engine's keys.
[[gate]]
name = "keys"  # stays
command = """
[reference]
"""
'''


@pytest.fixture
def pinned(cli):
    tiny_model("model", tokenizer=True)
    prompt = 'Say "hi"\n\\ \x7f'
    ran = cli("init", "model", "--prompt", prompt, "--policy", "lazy", "--template-arg", "reasoning_effort=low")
    assert ran.status == 0
    yield f"[low]<user>{prompt}<assistant>"
    apply_switches({})


def edit(old, new):
    assert old in PIN.read_text()
    PIN.write_text(PIN.read_text().replace(old, new))


def test_the_pin_is_found_from_below_and_moves_with_its_project(cli, pinned, tmp_path, monkeypatch):
    assert tomllib.loads(PIN.read_text())["pinned"].keys() - {"macos"} == FACTS
    Path("moved/deep").mkdir(parents=True)
    for name in ("model", PIN):
        Path(name).rename(Path("moved", name))
    monkeypatch.chdir("moved/deep")
    found = cli("prefill", "--json").json
    assert "".join(map(chr, found["tokens"])) == pinned
    assert (found["provenance"]["policy"], found["notes"]) == ("lazy", [])


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda: tiny_model("model", seed=1), "weights and config: pinned"),
        (lambda: tiny_model("model", rope_theta=500.0), "weights and config: pinned"),
        (lambda: Path("model/chat_template.jinja").write_text("{{ reasoning_effort }}x"), "tokenizer: pinned"),
        (lambda: edit('mlx-lm = "', 'mlx-lm = "9'), "mlx-lm: pinned 9"),
        (lambda: edit('chip = "', 'chip = "Another '), "chip: pinned Another"),
    ],
)
def test_drift_stops_the_run_and_is_named(cli, pinned, change, named):
    change()
    ran = cli("prefill", "--dump")
    assert ran.status == 2 and named in ran.err and ran.err.count(": pinned") == 1
    assert not Path("oracle").exists()
    assert cli("init", "--force").status == 0
    assert cli("prefill", "--json").json["provenance"]["policy"] == "lazy"


def test_options_may_change_the_prompt_but_not_the_model(cli, pinned):
    assert "overrode the pin's prompt" in cli("prefill", "--tokens", "1,2").out
    assert cli("prefill", "--model", tiny_model("copy", tokenizer=True)).status == 0
    other = tiny_model("other", seed=1, tokenizer=True)
    assert "weights and config: pinned" in cli("prefill", "--model", other).err
    assert "runtime: pinned mlx-lm, found mtplx" in cli("prefill", "--runtime", "mtplx").err
    assert cli("prefill", "--model", other, "--no-pin").status == 0


def test_switches_are_pinned_set_and_guarded(cli, pinned, monkeypatch):
    with monkeypatch.context() as shell:
        shell.setenv("MLX_SOME_ROUTE", "1")
        shell.setenv("MLX_HUB_TOKEN", "private")
        assert "MLX_SOME_ROUTE: pinned none, found 1" in cli("prefill").err
        assert cli("init", "--force", "--switch", "ENGINE_ROUTE=fast").status == 0
    assert "private" not in PIN.read_text()
    switches = {"MLX_SOME_ROUTE": "1", "ENGINE_ROUTE": "fast"}
    assert cli("prefill", "--json").json["provenance"]["switches"] == switches
    assert switches.items() <= os.environ.items()
    assert cli("prefill", "--no-pin", "--model", "model", "--json").json["provenance"]["switches"] == {}
    monkeypatch.setenv("ENGINE_ROUTE", "slow")
    assert "ENGINE_ROUTE: pinned fast, found slow" in cli("prefill").err


def test_pinning_anew_needs_force_and_keeps_the_gates(cli, pinned):
    PIN.write_text(f"# Ours.\n\n{PIN.read_text()}\n{GATES}")
    before = PIN.read_text()
    assert "--force" in cli("init", "model", "--prompt", "Other").err
    assert "does not exist" in cli("init", "./absent", "--force").err
    assert PIN.read_text() == before
    assert cli("init", "--force", "--prompt", "Other", "--switch", "ROUTE=1", "--kv-bits", "8").status == 0
    assert PIN.read_text().startswith("# Ours.\n") and PIN.read_text().endswith(GATES)
    assert tomllib.loads(PIN.read_text())["reference"]["prompt"] == "Other"


def test_a_new_key_goes_before_the_comment_on_the_next_table(cli):
    PIN.write_text(f'[reference]\nprompt = "Hi"  # ours\n\n{GATES}')
    assert cli("init", "--force").status == 0
    assert 'prompt = "Hi"  # ours\n' in PIN.read_text() and GATES in PIN.read_text()


def test_a_writer_needs_no_model(cli):
    assert cli("init", "--writer", "c", "--json").json["path"] is None
    assert [path.name for path in Path().iterdir()] == ["cacheoracle.h"]


@pytest.mark.weights
def test_a_hub_model_is_pinned_to_its_commit(cli, smollm2):
    found = cli("init", "HuggingFaceTB/SmolLM2-135M-Instruct", "--json").json
    assert (found["reference"]["revision"], found["reference"]["dtype"]) == (Path(smollm2).name, "bfloat16")


def test_a_template_gets_the_same_date_every_day(cli):
    write_tokenizer(tiny_model("model"), "{{ strftime_now('%d %b %Y') }}{{ messages[0].content }}")
    tokens = cli("prefill", "--model", "model", "--prompt", "!", "--json").json["tokens"]
    assert "".join(map(chr, tokens)) == "26 Jul 2024!"


def test_the_token_ids_of_the_pinned_prompt_are_pinned(cli, pinned, monkeypatch):
    monkeypatch.setattr("cacheoracle.reference.mlx.runtime.encode", lambda *arguments: [1, 2, 3])
    assert "token ids: pinned" in cli("prefill").err
    assert cli("prefill", "--prompt", "Another").status == cli("prefill", "--tokens", "1").status == 0


def test_the_version_of_macos_is_pinned_and_a_pin_without_it_holds(cli, pinned, monkeypatch):
    monkeypatch.setattr("platform.mac_ver", lambda: ("26.1", (), "arm64"))
    PIN.write_text(re.sub("(?m)^macos.*$", "", PIN.read_text()))
    assert cli("prefill", "--json").json["provenance"]["macos"] == "26.1"
    assert cli("init", "--force").status == 0
    monkeypatch.setattr("platform.mac_ver", lambda: ("26.2", (), "arm64"))
    assert "macos: pinned 26.1, found 26.2" in cli("prefill").err
