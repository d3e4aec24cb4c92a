import json
from pathlib import Path

import pytest
from tiny_models import tiny_model

MODEL = "--model", "model"


@pytest.fixture(autouse=True)
def model(cli):
    tiny_model("model")


def test_a_plan_given_back_is_walked_whatever_the_model_would_choose(cli):
    options = "--drafts", 3, "--decode", 2, "--turn-tokens", "9,8,7", "--prefill-step", 2, "--until", "warm"
    ran = cli("run", *MODEL, "--tokens", "1,2,3", *options, "--dump")
    assert "1 of 3 kept, by trim" in ran.out and "a turn of 3, 2 decoded" in ran.out
    plan = json.loads(Path("oracle/plan.json").read_text())
    assert (plan["prefill_steps"], plan["turn"], plan["turn_steps"]) == ([2, 1], [9, 8, 7], [2, 1])

    cli("run", *MODEL, "--plan", "oracle/plan.json", "--dump", "again")
    assert cli("diff", "again", "oracle", "--complete").status == 0
    other = tiny_model("other", seed=1)
    assert cli("run", "--model", other, "--plan", "oracle", "--json").json["plan"] == plan
    assert "decoded" not in cli("run", *MODEL, "--plan", "oracle", "--until", "verify", "--json").json["plan"]
    assert "ends at warm" in cli("run", *MODEL, "--plan", "oracle", "--until", "reopen").err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--tokens", "1", "--accepted", "5"], "cannot accept 5 of 4"),
        (["--tokens", "1", "--decode", "0"], "at least one draft and one decoded token"),
        (["--tokens", "1", "--turn", "a", "--turn-tokens", "1"], "both given"),
        (["--tokens", "1", "--turn-tokens", "500"], "outside this model's vocabulary"),
        (["--plan", "plan.json", "--drafts", "2"], "already fixes what --drafts"),
        (["--plan", "plan.json", "--tokens", "2"], "already fixes what --tokens"),
        (["--plan", "plan.json"], "is missing"),
    ],
)
def test_bad_options_are_refused(cli, options, message):
    ran = cli("run", *MODEL, *options)
    assert ran.status == 2 and message in ran.err
