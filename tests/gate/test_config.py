import pytest

from cacheoracle.gate.allowances import DeclaredTolerance
from cacheoracle.judge.criteria import make_criteria
from cacheoracle.schema import Table

COMMAND = '[[gate]]\nname = "a"\ncommand = "touch ran"\n'
ENGINE = '[[gate]]\nname = "b"\nengine = "e {out}"\n'
ENTRY = {
    "tensor": '"layers.0.keys"',
    "index": "[0, 1, 0, 2]",
    "native": '"0x8000"',
    "oracle": '"0x0000"',
    "reason": '"r"',
    "approver": '"a"',
}


def accept(**changes):
    return "[[gate.accept]]\n" + "".join(f"{key} = {value}\n" for key, value in (ENTRY | changes).items() if value)


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("gate = []", "lists no gates"),
        ('[reference]\nprompt = "x"', "lists no gates"),
        ('[gate]\nname = "a"\ncommand = "true"', "double brackets"),
        ('gate = ["true"]', "not a table"),
        ('[[gate]]\ncommand = "true"', "gate 1 has no name"),
        ('[[gate]]\nname = "a"', "nothing to run"),
        ('[[gate]]\nname = "a"\ncomand = "true"', "Did you mean command?"),
        ('[[gate]]\nname = "a"\ncommand = " "', "a shell command"),
        ('[[gate]]\nname = "a"\ncommand = "# make test"', "only comments"),
        (COMMAND + COMMAND, "listed twice"),
        (COMMAND + 'engine = "e"', "exactly one"),
        (COMMAND + 'tensors = ["*"]', "unknown key 'tensors'"),
        (COMMAND + "allow_failure = true", "unknown key 'allow_failure'"),
        *((COMMAND + f"timeout = {value}", "seconds") for value in ("0", "-1", "inf", "nan", "true", '"60"', "1e12")),
        (COMMAND + '[[gate]]\nname = "i"\ninvariance = ["pakc"]', "some of: repeat"),
        (COMMAND + '[[gate]]\nname = "i"\ninvariance = []', "not empty"),
        (COMMAND + ENGINE + "tensors = []", "not empty"),
        (ENGINE + 'stages = ["prefill"]', "cold-prefill"),
        (ENGINE + 'reference.modle = "x"', "Did you mean model?"),
        (ENGINE + 'native.axis = "x"', "Did you mean axes?"),
        (ENGINE + 'native_policy = ["all=deep"]', "no native policy"),
        (ENGINE + 'tolerance = "noise"', "with its reason"),
        (ENGINE + "tolerance = { noise = true }", "has no reason"),
        (ENGINE + 'tolerance = { noise = "false", reason = "r" }', "true or false"),
        (ENGINE + 'tolerance = { reason = "r" }', "exactly one"),
        (ENGINE + 'tolerance = { atol = 1, noise = true, reason = "r" }', "exactly one"),
        (ENGINE + 'tolerance = { noise = true, max_hidden = 30, reason = "r" }', "up to 1"),
        (ENGINE + 'tolerance = { atol = 1, max_hidden = 0.3, reason = "r" }', "Add noise = true"),
        (ENGINE + 'tolerance = { atol = inf, reason = "r" }', "atol = inf"),
        *((ENGINE + accept(**{key: None}), f"has no {key}") for key in ENTRY),
        (ENGINE + accept(index='"*"'), "one element"),
        (ENGINE + accept(index="[0, -1]"), "one element"),
        (ENGINE + accept(native="8000"), "as the report prints them"),
        (ENGINE + accept(native='"0x0"'), "accepts nothing"),
        (ENGINE + accept(approver='" "'), "whoever approved"),
        (ENGINE + accept() + accept(), "twice"),
        (ENGINE + 'tolerance = { noise = true, reason = "r" }\n' + accept(), "Keep one"),
    ],
)
def test_a_wrong_table_stops_the_run_before_any_gate(project, text, phrase):
    project.pin(text)
    ran = project.cli("gate")
    assert ran.status == 2
    assert phrase in ran.err
    assert "cacheoracle.toml" in ran.err
    assert [path.name for path in project.root.iterdir()] == ["cacheoracle.toml"]


def test_no_pin_and_an_unknown_name_are_errors(project):
    assert "no cacheoracle.toml" in project.cli("gate").err
    project.pin(COMMAND)
    assert "Its gates are: a" in project.cli("gate", "b").err


def test_listing_runs_nothing(project):
    project.pin(COMMAND + "timeout = 5\n" + ENGINE + accept())
    listed = project.cli("gate", "--list", "--json").json["gates"]
    assert [tuple(gate.values()) for gate in listed] == [("a", "command", 5), ("b", "parity", 600)]
    assert not (project.root / "ran").exists()


def test_a_gate_can_allow_a_pass_to_hide_more():
    table = Table({"noise": True, "max_hidden": 0.3, "reason": "a 4-bit cache"}, "tolerance")
    assert make_criteria(**DeclaredTolerance.parse(table).arguments).max_hidden == 0.3
