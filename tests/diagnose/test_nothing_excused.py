"""Nothing in a dump, and no option that is about something else, excuses a fault beside it."""

import json

import numpy as np
import pytest
from port_dumps import NOISE, computed, plant, saved, small_model, tail_dropped

pytestmark = pytest.mark.slow


def probed(model, *plants):
    """Return the port's cache and logits, with the input and the output of layer 0's query projection."""
    seen = {}

    def keep(name):
        return lambda x, at: seen.setdefault(name, x) if at.module.endswith("layers.0.self_attn.q_proj") else x

    watching = (
        plant("linear-input", keep("layers.0.input_layernorm")),
        plant("linear-output", keep("layers.0.self_attn.q_proj")),
    )
    return computed(model, *plants, *watching, keep=("layers", "logits", "hidden")) | seen


def status(cli, tensors, model, *options):
    return cli("check", saved(tensors), "--model", model, *NOISE, *options).status


def test_a_probe_before_the_first_product_passes_and_hides_no_fault_in_the_residual_stream(cli):
    model = small_model()
    assert status(cli, probed(model), model) == 0
    assert status(cli, probed(model, tail_dropped(0, 90)), model, "--budget", "1") == 1


def test_a_lone_probe_does_not_choose_its_own_precision(cli):
    tensors = probed(model := small_model())
    name = "layers.0.self_attn.q_proj"
    tensors[name] = (tensors[name].astype(np.float32).view(np.uint32) & 0xFFE00000).view(np.float32)
    assert status(cli, tensors, model) == 1


def test_the_second_best_token_fails_beside_float32_logits_unless_it_is_left_out(cli):
    tensors = computed(model := small_model())
    (saved(tensors) / "generated.json").write_text(json.dumps(np.argsort(tensors["logits"][-1])[-2:-1].tolist()))
    assert status(cli, tensors, model) == 1
    assert status(cli, tensors, model, "--ignore", "generated.json") == 0


def test_a_numeric_tolerance_does_not_excuse_lost_rows(cli):
    tensors = computed(model := small_model(), keep=("layers",))
    for rows in tensors.values():
        rows[:, -4:] = 0
    assert status(cli, tensors, model, "--atol", "10") == 1


def test_log_probabilities_that_do_not_add_up_fail(cli):
    logits = computed(model := small_model())["logits"]
    normalized = logits - np.log(np.exp(logits).sum())
    assert status(cli, {"logits": normalized}, model) == 0
    assert status(cli, {"logits": normalized + 0.05}, model, "--budget", "1") == 1


def test_stages_of_the_plan_that_the_dump_lacks_are_not_seen_and_fail_a_complete_check(cli, tmp_path):
    model = small_model()
    cli("run", "--model", model, "--tokens", "5,6,7,8", "--until", "cold", "--dump", "native")
    asked = "check", "native", "--model", model, "--ignore", "verify*", "--ignore", "cold *", "--json"
    ran = cli(*asked)
    assert (ran.status, "the stage cold of its plan" in ran.json["coverage"]["not_reached"]) == (0, True)
    assert cli(*asked, "--complete").status == 1
