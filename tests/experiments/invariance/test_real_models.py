"""mlx-lm's own models: no alarm where they are invariant, and an alarm where they are not."""

import json
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import mlx.core as mx
import pytest
from tiny_models import COMMON, tiny_model

from cacheoracle.experiments.invariance import EXPERIMENTS

pytestmark = pytest.mark.cpu  # a GPU's sums depend on the number of rows
OLD_MLX_LM = version("mlx-lm").startswith("0.31.")
IN_PROCESS = [name for name in EXPERIMENTS if name != "repeat"]
UNBATCHED = [name for name in IN_PROCESS if name != "pack"]


def statuses(ran):
    return {each["name"]: each["status"] for each in ran.json["experiments"]}


def test_a_tiny_llama_passes_all_eight(invariance):
    ran = invariance("--json")
    assert (ran.status, ran.json["verdict"], ran.json["completed"], ran.json["passed"]) == (0, "identical", True, True)
    assert list(statuses(ran)) == ["repeat", "pack", "chunk", "decode", "rollback", "restore", "causal", "observer"]
    assert all(check["passed"] for each in ran.json["experiments"] for check in each["checks"])


@pytest.mark.weights
def test_smollm2_passes_all_eight(cli, smollm2):
    ran = cli(
        "invariance", "--model", smollm2, "--prompt", "Count to ten, and then stop.", "--no-chat-template", "--json"
    )
    assert (ran.status, statuses(ran)) == (0, dict.fromkeys(EXPERIMENTS, "passed"))


@pytest.mark.parametrize(
    ("family", "names", "options"),
    [
        ("gemma3_text", IN_PROCESS, ()),  # its window is 8
        ("gemma3_text", IN_PROCESS, ("--prefill-step", 4)),
        ("qwen3_next", UNBATCHED if OLD_MLX_LM else IN_PROCESS, ()),
        ("mamba", UNBATCHED, ()),
        ("deepseek_v3", [name for name in IN_PROCESS if name != "decode"], ()),
        ("llama", UNBATCHED, ("--kv-bits", 4, "--kv-group-size", 32)),
        ("llama", ["pack", "rollback", "restore", "causal", "observer"], ("--max-kv-size", 8)),
    ],
)
def test_no_false_alarm_on_other_caches(invariance, family, names, options):
    assert statuses(invariance(*names, *options, "--json", family=family)) == dict.fromkeys(names, "passed")


@pytest.mark.parametrize("tokens", ["0", "7,7,7,7,7,7,7,7,7"])
def test_a_poor_prompt_still_tests_something(invariance, tokens):
    assert invariance(*IN_PROCESS, tokens=tokens).status == 0
    for name, fault in (("causal", "Unmasked"), ("pack", "PaddingUnmasked"), ("chunk", "ChunkRestartsPositions")):
        assert invariance(name, fault=fault, tokens=tokens).status == 1


def test_minicpm3_ignores_the_padding_mask_until_mlx_lm_0_32(invariance):
    ran = invariance("pack", "--json", family="minicpm3")
    (pack,) = ran.json["experiments"]
    if OLD_MLX_LM:
        assert (ran.status, pack["blamed"], pack["first"]["layer"]) == (1, ["padding-length"], 1)
    else:
        assert (ran.status, pack["bitwise"]) == (0, True)


def test_mamba_runs_its_recurrence_over_the_padding(invariance):
    (pack,) = invariance("pack", "--json", family="mamba").json["experiments"]
    assert (pack["blamed"], pack["first"]["layer"]) == (["padding-length", "pad-token"], 0)


def test_deepseek_decodes_in_other_bits_than_it_prefills(invariance):
    ran = invariance("decode", "--json", family="deepseek_v3")
    (decode,) = ran.json["experiments"]
    assert (ran.status, decode["first"]["tensor"], decode["first"]["position"]) == (1, "layers.1.keys", 12)
    assert [cause["id"] for cause in decode["causes"]] == ["rounding-noise"]


@pytest.mark.parametrize(
    ("tolerance", "passed"), [(("--tolerance", "noise"), True), (("--atol", 1e-4), True), (("--atol", 1e-12), False)]
)
def test_a_tolerance_passes_without_hiding_that_bits_differ(invariance, tolerance, passed):
    ran = invariance("decode", *tolerance, "--json", family="deepseek_v3")
    (decode,) = ran.json["experiments"]
    assert (decode["passed"], decode["bitwise"], decode["first"]["layer"]) == (passed, False, 1)
    assert ran.json["verdict"] == ("within-tolerance" if passed else "different")


def test_a_full_ring_with_kept_rows_is_explained(invariance):
    (decode,) = invariance("decode", "--max-kv-size", 8, "--json").json["experiments"]
    assert not decode["passed"]
    assert "--max-kv-size is full" in decode["notes"][0]


@pytest.mark.slow
def test_the_built_in_model_passes(cli):
    names = [name for name in EXPERIMENTS if name != "pack" or not OLD_MLX_LM]
    assert statuses(cli("invariance", *names, "--json")) == dict.fromkeys(names, "passed")


@pytest.mark.slow
def test_a_deep_bank_loses_the_built_in_models_negative_zero(cli):
    (restore,) = cli("invariance", "restore", "--bank-policy", "deep", "--json").json["experiments"]
    assert (restore["first"]["tensor"], restore["first"]["index"]) == ("layers.35.keys", [0, 1, 0, 2])
    assert [cause["id"] for cause in restore["causes"]] == ["signed-zero"]


def test_the_summary_sets_faults_apart_from_rounding(cli):
    tiny_model("latent", "deepseek_v3")
    ran = cli("invariance", "decode", "--model", "latent", "--tokens", "3,4,5,6,7,8,9,10")
    assert ran.status == 1 and ran.out.startswith("ROUNDING  decode differs by rounding alone")
    assert "--tolerance noise" in ran.out.split("\n\n")[2]
    tiny_model("recurrent", "mamba")
    ran = cli("invariance", "pack", "--model", "recurrent", "--tokens", "3,4,5,6,7,8,9,10")
    assert ran.out.startswith("FAILED  pack failed") and "--tolerance noise" not in ran.out


PHI3SMALL = {"dense_attention_every_n_layers": 2, "ff_intermediate_size": 128, "gegelu_limit": 1.0}
PHI3SMALL |= {"layer_norm_epsilon": 1e-5, "vocab_size": 100352}  # its unused tokens have fixed ids
AFM7 = {"hidden_dim": 128, "num_layers": 4, "num_kv_reuse_layers": 2, "num_heads": 4, "num_kv_heads": 2}


@pytest.mark.skipif(version("mlx-lm") != "0.32.2", reason="the docs list the faults of this version")
@pytest.mark.parametrize(
    ("family", "config", "name"),
    [
        ("plamo3", {"window_size": 8, "sliding_window_pattern": 2}, "decode"),
        pytest.param("phi3small", PHI3SMALL, "causal", marks=pytest.mark.slow),
        ("afm7", AFM7, "pack"),  # it rounds its own cache to integers, and only its logits move
    ],
)
def test_a_known_fault_of_mlx_lm_is_not_called_rounding(cli, family, config, name):
    module, config = import_module(f"mlx_lm.models.{family}"), COMMON | config | {"model_type": family}
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps(config))
    mx.random.seed(0)
    module.Model(module.ModelArgs.from_dict(config)).save_weights("model/model.safetensors")
    tokens = ",".join(map(str, range(3, 23)))
    ran = cli("invariance", name, "--model", "model", "--tokens", tokens, "--json")
    assert (ran.status, ran.json["summary"]) == (1, f"{name} failed; 0 of 1 experiment passed")
