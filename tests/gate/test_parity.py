"""A parity gate passes on equal bits, and fails closed on everything else."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import pytest
from tiny_models import tiny_model


def test_equal_bits_pass_and_one_flipped_bit_fails_at_its_place(port):
    assert port.passes()["compared"] == len(port.arrays)
    native, oracle = port.flip("layers.1.values", (0, 1, 7, 3))
    first = port.fails("1 element differs")["first"]
    assert (first["tensor"], first["index"]) == ("layers.1.values", [0, 1, 7, 3])
    assert (int(first["a"], 16), int(first["b"], 16)) == (native, oracle)


def test_the_engine_gets_the_plan_the_model_and_an_empty_folder(port):
    checks = 'cmp {plan} \\"$CACHEORACLE_PLAN\\"; rmdir {out}; mkdir {out}'
    port.parity(engine=checks + "; cp {plan} {model}/config.json .; cp made/* {out}", reference="prefill_step = 5")
    assert port.gate()[1]["completed"]  # on a GPU, other steps give other bits
    plan = json.loads(Path("plan.json").read_text())
    assert (plan["tokens"], plan["prefill_steps"]) == (port.TOKENS, [5, 5, 2])
    assert json.loads(Path("config.json").read_text())["model_type"] == "llama"


@pytest.mark.parametrize(
    ("engine", "phrase"),
    [
        ("true", "wrote nothing"),
        ("echo done > {out}/run.log", "no tensor"),
        ("cp made/* {out}; exit 3", "exited with status 3"),
        ("false; cp made/* {out}", "exited with status 1"),
        ("cp made/* {out}; false | cat", "exited with status 1"),
        ("cp made/* {out}; kill -SEGV $$", "killed by signal 11"),
        ("head -c 5000 made/* > {out}/cold-prefill.safetensors", "cut short"),
        ("cp -p made/* {out}", "leftover"),
        ("ln made/* {out}", "leftover"),
        ('ln -s \\"$PWD\\"/made/* {out}', "is a link"),
        ("cp made/* {out}; head -c 3072 /dev/zero > {out}/key99.f32", "no counterpart"),
        ("cp .cacheoracle/oracles/*/* {out}", "copy of the oracle"),
    ],
)
def test_an_engine_that_did_not_do_its_job_fails(port, engine, phrase):
    port.passes()  # so that a correct dump of an earlier run has existed
    os.utime("made/cold-prefill.safetensors", (1e9, 1e9))
    port.parity(engine=engine)
    port.fails(phrase)


def test_a_missing_tensor_fails_unless_it_is_not_declared(port):
    port.save({name: array for name, array in port.arrays.items() if name != "layers.1.values"})
    port.fails("1 declared tensor missing", "layers.1.values")
    port.pin(port.REFERENCE + port.PARITY.replace("layers.*", "*.keys"))
    port.passes()
    port.pin(port.REFERENCE + port.PARITY.replace('tensors = ["layers.*"]', ""))
    port.fails("3 declared tensors missing", "logits", "Have the engine dump them.")


def test_a_gate_that_lacks_only_the_outputs_says_how_to_leave_them_out(port):
    port.pin(port.REFERENCE + port.PARITY.replace('tensors = ["layers.*"]', ""))
    port.fails("2 declared tensors missing", "or add tensors = [", "layers.*")


def test_a_tensor_that_is_written_must_match_even_if_not_declared(port):
    port.flip("layers.1.values", (0, 0, 0, 0))
    port.pin(port.REFERENCE + port.PARITY.replace("layers.*", "*.keys"))
    port.fails("differs")


@pytest.mark.parametrize(
    ("extra", "phrase"),
    [
        ('stages = ["cold-prefill", "cold"]', "missing: cold layers.0.keys"),
        ('native = { ignore = "*values*" }', "missing: cold-prefill layers.0.values"),
        ('state = ["*.offset"]', "does not record the declared state layers.0.offset"),
        ('state = ["*.ofset"]', "records no state '*.ofset'"),
    ],
)
def test_all_that_is_declared_is_required(port, extra, phrase):
    port.parity(extra)
    port.fails(phrase)


def test_a_pattern_that_selects_nothing_fails(port):
    port.pin(port.REFERENCE + port.PARITY.replace('"layers.*"', '"layers.*", "layer.0.keys"'))
    port.fails("'layer.0.keys'")


def test_offsets_and_tokens_are_compared(port):
    port.parity('state = ["*"]')
    Path("made/state.json").write_text(json.dumps({"offset": len(port.TOKENS)}))
    port.passes()
    Path("made/tokens.json").write_text(json.dumps(port.TOKENS[::-1]))
    port.fails("tokens differ")
    Path("made/tokens.json").unlink()
    Path("made/state.json").write_text('{"offset": 3}')
    port.fails("offset differs")


def test_a_measurement_fails_and_names_the_policy(port):
    tiny_model("model", "qwen3")
    weights = mx.load("model/model.safetensors")
    weights["model.layers.0.self_attn.k_norm.weight"] *= mx.arange(32) % 16 > 0  # zero gains give zeros of both signs
    mx.eval(weights)
    mx.save_safetensors("model/model.safetensors", weights)
    port.compute()
    port.parity(reference='policy = "deep"')
    assert port.fails("use the policy lazy")["verdict"] == "measurement"
    port.parity('tolerance = { atol = 1, reason = "any" }', reference='policy = "deep"')
    port.fails("use the policy lazy")
    port.parity(reference='policy = "lazy"')
    port.passes()
    port.parity(reference='policy = "deep"')
    port.flip("layers.1.values", (0, 0, 0, 0))
    assert port.fails("differ")["first"]["tensor"] == "layers.1.values"


def test_a_probe_is_refused_on_either_side(port):
    assert port.cli("probe", "made", "--dump", "probe").status == 0
    port.parity('oracle = "probe"')
    port.fails("is a probe")
    port.parity(engine="cp probe/* {out}")
    port.fails("is a probe")


def test_a_drifted_pin_fails_even_with_a_cached_oracle(port, monkeypatch):
    digest = port.passes()["oracle"]["provenance"]["digest"]
    port.parity(reference=f'[switches]\n[pinned]\ndigest = "{digest}"')
    port.passes()
    with monkeypatch.context() as changed:
        changed.setenv("MLX_DISABLE_COMPILE", "1")
        port.fails("drifted", "MLX_DISABLE_COMPILE")
    port.use_model(seed=1)
    port.fails("drifted", "weights and config")
    port.parity(reference='[pinned]\nmlx = "0.1.0"')
    port.fails("drifted", "pinned 0.1.0")


def test_the_oracle_is_cached_by_all_that_determines_it(port, monkeypatch):
    assert [port.passes()["oracle"]["source"] for _ in range(2)] == ["computed", "cached"]
    port.parity("timeout = 50", engine="true; cp made/* {out}")
    port.passes()
    assert port.loads == 1
    changes = [
        lambda: port.use_model(seed=1),
        lambda: port.use_model(seed=1, rope_theta=500.0),
        lambda: port.parity(reference='dtype = "float32"'),
        lambda: port.parity(reference="prefill_step = 3"),
        lambda: port.parity("reference = { tokens = [1, 2, 3] }"),
        lambda: port.parity('stages = ["verify"]'),
        lambda: monkeypatch.setenv("MLX_SOME_ROUTE", "1"),
        lambda: monkeypatch.setattr("platform.mac_ver", lambda: ("99.1", (), "arm64")),
    ]
    for loads, change in enumerate(changes, 2):
        change()
        port.gate()
        assert port.loads == loads
    assert len(list(Path(".cacheoracle/oracles").iterdir())) == 5


@pytest.mark.parametrize("cut", [False, True])
def test_a_damaged_cache_is_never_used(port, cut):
    port.passes()
    (file,) = Path(".cacheoracle/oracles").glob("*/*.safetensors")
    content = bytearray(file.read_bytes())
    content[8 + int.from_bytes(content[:8], "little")] ^= 1
    file.write_bytes(content[:-1] if cut else content)
    if not cut:
        port.fails("cached oracle was damaged")
    assert port.passes()["oracle"]["source"] == "computed"


def test_a_control_scenario_gates_another_family(port):
    port.use_model("qwen3", "qwen", "made-qwen")
    control = port.PARITY.replace("parity", "control").replace("made", "made-qwen") + 'reference.model = "./qwen"'
    port.parity(control)
    assert port.passes()["oracle"]["provenance"]["model"] == "qwen"
    shutil.copy("made/cold-prefill.safetensors", "made-qwen")
    port.fails("differ")
    assert [entry["passed"] for entry in port.receipt["gates"]] == [True, False]


def test_a_given_plan_is_walked(port):
    plan = {"tokens": port.TOKENS, "drafts": [3, 4, 5], "accepted": 0}
    Path("plan.json").write_text(json.dumps(plan))
    port.parity('plan = "plan.json"\nstages = ["verify"]', engine="cp made/* {out}/verify.safetensors")
    port.passes()  # no draft was accepted, so the cache is that of the prefill
    Path("plan.json").write_text(json.dumps(plan | {"accepted": 1}))
    port.fails()


def gate_without_mlx(*arguments):
    """In a new process in which MLX and the hub's libraries cannot be imported, and no other Python can start."""
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['mlx', 'mlx_lm', 'transformers', 'huggingface_hub']));"
        "sys.executable = 'false'; from cacheoracle.cli import main; main()"
    )
    ran = subprocess.run([sys.executable, "-c", code, "gate", "--json", *arguments], capture_output=True, text=True)
    assert ran.stdout, ran.stderr
    return ran.returncode, json.loads(ran.stdout)["gates"][0]


def test_a_gate_without_check_does_not_import_it(port):
    port.passes()
    code = "import sys, cacheoracle.cli as cli; assert cli.execute(['gate']) == 0; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "cacheoracle.gate.parity" in imported
    assert not [name for name in imported if name.startswith(("cacheoracle.check.", "cacheoracle.reference.editing"))]


def test_an_unchanged_gate_needs_no_mlx(port):
    port.passes()
    status, entry = gate_without_mlx()
    assert (status, entry["oracle"]["source"]) == (0, "cached")


def test_a_committed_manifest_gates_with_neither_weights_nor_mlx(port):
    port.parity('oracle = "oracles/tiny.json"')
    port.fails("--record")
    port.passes("--record")
    assert str(port.root) not in Path("oracles/tiny.json").read_text()
    shutil.rmtree("model")
    shutil.rmtree(".cacheoracle")
    assert gate_without_mlx()[0] == 0
    port.flip("layers.1.keys", (0, 0, 2, 2))
    status, entry = gate_without_mlx()
    assert (status, entry["first"]["tensor"], entry["first"]["index"]) == (1, "layers.1.keys", None)


def test_a_failure_against_a_manifest_is_located_where_the_model_is_at_hand(port):
    port.parity('oracle = "tiny.json"')
    port.passes("--record")
    port.flip("layers.1.keys", (0, 0, 2, 2))
    assert port.fails()["first"]["index"] == [0, 0, 2, 2]
    port.use_model(seed=1)  # the engine and this machine's reference now agree, but not with the manifest
    assert port.fails()["first"]["index"] is None


@pytest.mark.parametrize(
    "change",
    ["tokens = [1, 2]", 'dtype = "float32"', "kv_bits = 8", 'policy = "lazy"', 'pinned.digest = "0"', 'model = "./b"'],
)
def test_a_manifest_that_is_not_the_pins_fails(port, change):
    port.parity('oracle = "tiny.json"')
    port.passes("--record")
    port.parity(f'oracle = "tiny.json"\nreference.{change}')
    port.fails("drifted from the pin", change.partition(" ")[0].removeprefix("pinned."))


def test_recording_replaces_only_a_manifest(port):
    port.parity('oracle = "model/config.json"')
    before = Path("model/config.json").read_text()
    assert "not replaced" in port.gate("--record")[1]["summary"]
    assert Path("model/config.json").read_text() == before


@pytest.mark.parametrize("oracle", ["tiny.json", "whole", "foreign"])
def test_ignoring_files_does_not_shrink_a_committed_oracle(port, oracle):
    port.parity('oracle = "tiny.json"')
    port.passes("--record")
    port.cli("prefill", "--dump", "whole")
    shutil.copytree("made", "foreign")
    port.parity(f'oracle = "{oracle}"\nnative.ignore = ["*values*"]')
    port.fails("2 declared tensors missing")


@pytest.mark.parametrize("oracle", ["tiny.json", "foreign"])
def test_the_weights_that_an_engine_is_given_must_be_the_committed_oracles(port, oracle):
    port.parity('oracle = "tiny.json"')
    digest = port.passes("--record")["oracle"]["provenance"]["digest"]
    shutil.copytree("made", "foreign")
    pinned = f'pinned.digest = "{digest}"' if oracle == "foreign" else ""
    port.parity(f'oracle = "{oracle}"\nreference = {{ {pinned} }}', engine="ls {model}; cp made/* {out}")
    port.passes()
    tiny_model("model", seed=1)
    port.fails("are not those of", oracle)


@pytest.mark.parametrize("table", ["", "[switches]"])
def test_a_switch_that_a_committed_oracle_lacks_is_drift(port, monkeypatch, table):
    port.parity('oracle = "tiny.json"', reference=table)
    port.passes("--record")
    monkeypatch.setenv("MLX_SOME_ROUTE", "1")
    port.fails("drifted", "MLX_SOME_ROUTE")


@pytest.mark.parametrize(("line", "named"), [("tokens =", "tokens"), ("dtype =", "dtype"), ("plan =", "tokens")])
def test_a_setting_that_was_removed_from_the_pin_is_drift(port, line, named):
    Path("plan.json").write_text(json.dumps({"tokens": port.TOKENS}))
    port.parity('oracle = "tiny.json"' + ('\nplan = "plan.json"' if line == "plan =" else ""), 'dtype = "float32"')
    lines = Path("cacheoracle.toml").read_text().splitlines()
    lines = [each for each in lines if not (line == "plan =" and each.startswith("tokens ="))]
    port.pin("\n".join(lines))
    assert port.gate("--record")[1]["completed"]
    port.pin("\n".join(each for each in lines if not each.startswith(line)))
    port.fails("drifted from the pin", named)


RUNTIME = """
import runpy
import gate_helper
from cacheoracle.reference.runtimes.mlx_lm import MlxLm

class Scaled(MlxLm):
    def __init__(self, folder, settings):
        super().__init__(folder, settings)
        self.model.model.embed_tokens.weight *= gate_helper.SCALE * runpy.run_path("unimported.py")["SCALE"]
"""


@pytest.mark.parametrize("file", ["gate_helper.py", pytest.param("unimported.py", marks=pytest.mark.slow)])
def test_a_cached_oracle_is_stale_once_any_code_that_made_it_changes(project, file):
    project.use_model()
    Path("gate_runtime.py").write_text(RUNTIME)
    for name in ("gate_helper.py", "unimported.py"):
        Path(name).write_text("SCALE = 1")
    project.parity(reference='runtime = "gate_runtime.py:Scaled"')
    assert [project.passes()["oracle"]["source"] for _ in range(2)] == ["computed", "cached"]
    Path(file).write_text("SCALE = -2")
    assert project.fails("differ")["oracle"]["source"] == "computed"


@pytest.mark.slow
@pytest.mark.parametrize("on_path_at_first", [False, True])
def test_a_cached_oracle_is_stale_under_an_edited_copy_of_mlx_lm(project, monkeypatch, on_path_at_first):
    import mlx_lm

    def put_on_path():
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(project.root / "edited"), *sys.path]))

    project.use_model()
    project.parity()
    Path("edited").mkdir()
    if on_path_at_first:
        put_on_path()
    project.passes()
    source = Path(shutil.copytree(Path(mlx_lm.__file__).parent, "edited/mlx_lm"), "models/llama.py")
    source.write_text(source.read_text().replace("head_dim**-0.5", "head_dim**-0.25"))
    put_on_path()
    assert project.fails("differ")["oracle"]["source"] == "computed"
