import pytest
from tiny_models import tiny_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return "--model", tiny_model(tmp_path_factory.mktemp("llama")), "--tokens", "5,9,2,77,3"


def test_diff_names_the_first_probe_and_the_last_clean_one(cli, model):
    ran = cli("trace", *model, "--layer", "1", "--dump")
    assert (ran.status, "probing changed no bit" in ran.out, "layers.1.self_attn.sdpa" in ran.out) == (0, True, True)
    assert cli("trace", *model, "--runtime", "planted_layers:activation", "--dump", "native").status == 0
    assert cli("diff", "native", "trace", "--json").json["first"]["tensor"] == "layers.1.mlp.down_proj.input"
    assert "layers.1.mlp.up_proj" in cli("diff", "native", "trace").out
    assert cli("verify", "trace").status == 0


@pytest.mark.parametrize(("runtime", "repeats"), [("shy", True), ("restless", False)])
def test_probes_that_change_a_bit_are_reported(cli, model, runtime, repeats):
    ran = cli("trace", *model, "--runtime", f"planted_layers:{runtime}", "--json", "--dump")
    observer = ran.json["observer"]
    assert (ran.status, observer["changed"][0], observer["repeats"]) == (1, "layers.1.keys", repeats)
    assert "not the reference's own" in " ".join(cli("inspect", "trace").out.split())


def test_an_origin_that_watching_changes_is_reported(cli, model):
    ran = cli("trace", *model, "--runtime", "planted_layers:shy", "--origin", "layers.1.keys", "--index", "0,0,0,0")
    assert (ran.status, "Tracing changed this element" in ran.out) == (1, True)


def test_the_source_of_the_founding_negative_zero(cli):
    ran = cli("trace", "--origin", "layers.35.keys", "--index", "0,1,0,2", "--policy", "deep", "--json")
    source = ran.json["source"]
    assert (ran.status, source["site"], source["first"]) == (0, "layers.35.self_attn.k_norm", "-0.0")
    assert [(each["role"], each["bits"]) for each in source["operands"]][1] == (
        "layers.35.self_attn.k_norm.weight",
        "0x0000",
    )
    assert (ran.json["computed"]["bits"], ran.json["stored"]["bits"]) == ("0x8000", "0x0000")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--origin", "layers.0.keys"], "go together"),
        (["--origin", "layers.0.keys", "--index", "0,-1"], "whole numbers"),
        (["--origin", "layers.0.keys", "--index", "0,0,5,0"], "[1, 2, 5, 32]"),
        (["--origin", "layers.0.key", "--index", "0"], "layers.0.keys"),
        (["--origin", "layers.9.keys", "--index", "0"], "no tensor or probe"),
        (["--origin", "logits", "--index", "0,0,0", "--dump"], "writes no dump"),
        (["--layer", "9"], "9"),
    ],
)
def test_bad_input(cli, model, arguments, message):
    ran = cli("trace", *model, *arguments)
    assert (ran.status, message in ran.err) == (2, True)


def test_a_trace_never_replaces_a_models_dump(cli, model):
    assert cli("prefill", *model, "--dump").status == 0
    assert cli("trace", *model, "--dump", "oracle").status == 2
