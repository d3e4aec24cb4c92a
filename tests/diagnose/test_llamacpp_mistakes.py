"""`check` on real llama.cpp, which runs SmolLM2 from GGUF files that were converted rightly and wrongly."""

import subprocess

import pytest
from real_engines import FLOAT32_CACHE, PROMPT, llamacpp_state, llamacpp_text, story_tokens, write_gguf

pytestmark = pytest.mark.llamacpp

GATE_AND_UP = ("gate_proj", "up_proj")


@pytest.fixture
def convert(smollm2, tmp_path):
    yield lambda **mistakes: write_gguf(smollm2, tmp_path, **mistakes)
    (tmp_path / "model.gguf").unlink(missing_ok=True)  # half a gigabyte


@pytest.fixture
def check_state(cli, smollm2, tmp_path):
    def check(gguf, *options):
        native = llamacpp_state(gguf, story_tokens(smollm2), tmp_path / "native", *options)
        return cli("check", native, "--model", smollm2, "--tolerance", "noise", "--json")

    return check


def sole_cause(ran):
    assert ran.status == 1, ran.out + ran.err
    (cause,) = ran.json["causes"]
    assert cause["proof"] == "fit"
    assert "layer" not in cause["params"]
    return cause


@pytest.mark.parametrize("options", [(), FLOAT32_CACHE], ids=["float16-cache", "float32-cache"])
def test_the_right_gguf_passes(convert, check_state, options):
    ran = check_state(convert(), *options)
    assert (ran.status, ran.json["verdict"]) == (0, "within-tolerance"), ran.out


def test_a_wrong_epsilon_is_named_from_a_float32_cache(convert, check_state):
    cause = sole_cause(check_state(convert(rms_norm_eps=1e-6), *FLOAT32_CACHE))
    assert (cause["id"], cause["params"]["eps"]) == ("norm-eps", pytest.approx(1e-6, rel=0.02))


def test_swapped_gate_and_up_weights_are_named_from_the_state(convert, check_state):
    assert sole_cause(check_state(convert(swap=GATE_AND_UP)))["id"] == "weight-swap"


def test_swapped_gate_and_up_weights_are_named_from_the_text_alone(convert, cli, smollm2):
    text = llamacpp_text(convert(swap=GATE_AND_UP))
    ran = cli("check", "--model", smollm2, "--prompt", PROMPT, "--no-chat-template", "--generated", text, "--json")
    assert sole_cause(ran)["id"] == "weight-swap"


def test_q8_0_weights_are_named(convert, check_state):
    assert sole_cause(check_state(convert(quantize="Q8_0")))["id"] == "weight-precision"


def test_a_declared_q4_k_m_file_passes_and_a_wrong_base_on_top_of_it_is_named(convert, cli, smollm2, tmp_path):
    subprocess.run(
        ["llama-quantize", convert(), small := tmp_path / "small.gguf", "Q4_K_M"], check=True, capture_output=True
    )

    def check(name, *options):
        native = llamacpp_state(small, story_tokens(smollm2), tmp_path / name, *options)
        return cli("check", native, "--model", smollm2, "--weights", small, "--tolerance", "noise", "--json")

    assert (ran := check("right")).status == 0, ran.out + ran.err
    cause = sole_cause(check("wrong", "--rope-freq-base", "50000"))
    assert (cause["id"], cause["params"]["base"]) == ("rope-frequency", pytest.approx(5e4, rel=0.02))
