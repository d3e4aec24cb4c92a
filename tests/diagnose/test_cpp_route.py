"""`check` on the C++ example engine, which is right but casts at another step than MLX does."""

import pytest
from port.seeded import write_model
from real_engines import GAIN_BEFORE_CAST, build_cpp_engine, cpp_dump, story_tokens

pytestmark = pytest.mark.native


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    folder = tmp_path_factory.mktemp("engines")
    return build_cpp_engine(folder / "same"), build_cpp_engine(folder / "moved", GAIN_BEFORE_CAST)


@pytest.fixture(params=["tiny", pytest.param("real", marks=pytest.mark.weights)])
def subject(request, tmp_path):
    """A model and its tokens."""
    if request.param == "tiny":
        # This seed gives bfloat16 weights and no RoPE scaling.
        return write_model(tmp_path / "model", "llama", seed=13), list(range(5, 125, 3))
    model = request.getfixturevalue("smollm2")
    return model, story_tokens(model)


def test_a_gain_before_the_cast_is_an_exact_route(cli, engines, subject, tmp_path):
    model, tokens = subject
    same, moved = (cpp_dump(engine, model, tokens, tmp_path / engine.parent.name) for engine in engines)
    assert cli("check", same, "--model", model, "--json").json["verdict"] == "identical"

    ran = cli("check", moved, "--model", model, "--json")
    assert ran.status == 1
    assert [(cause["id"], cause["proof"]) for cause in ran.json["causes"]] == [("route", "exact")]
    assert cli("check", moved, "--model", model, "--tolerance", "noise").status == 0
