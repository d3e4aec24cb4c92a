"""The text that users write: the pin, plans and token lists."""

import json
import re

import pytest

from cacheoracle.errors import CacheOracleError
from cacheoracle.pin.file import read_pin
from cacheoracle.pin.plan import Plan, read_plan
from cacheoracle.pin.policies import Policies
from cacheoracle.pin.settings import Settings
from cacheoracle.pin.tokens import parse_layers, parse_tokens

PIN_VERSION_1 = """version = 1
[reference]
model = "org/name"
revision = "1234e56"
tokens = [1, 2]
policy = ["lazy", "mtp=deep"]
[switches]
MLX_ROUTE = "0"
[pinned]
mlx = "0.30"
[native]
axes = "position,head,dim"
[[gate]]
name = "keys"
"""
PLAN_VERSION_1 = {
    "format": "cacheoracle-plan",
    "version": 1,
    "tokens": [1, 2, 3],
    "prefill_steps": [2, 1],
    "drafts": [4, 5],
    "accepted": 1,
    "rollback": "trim",
    "decoded": [6],
    "turn": [7, 8],
    "turn_steps": [2],
    "warm_decoded": [9],
    "reopen_decoded": [10],
}


def written(folder, text):
    (path := folder / "file").write_bytes(text.encode())
    return path


def test_a_pin_of_version_1(tmp_path):
    pin = read_pin(written(tmp_path, "\ufeff" + PIN_VERSION_1.replace("\n", "\r\n")))
    policy = Policies("lazy", (("mtp", "deep"),))
    expected = {"switches": {"MLX_ROUTE": "0"}, "pinned": {"mlx": "0.30"}, "origin": str(pin.path)}
    assert pin.settings == Settings("org/name", "1234e56", tokens=(1, 2), policy=policy, **expected)
    assert Settings.from_json(json.loads(json.dumps(pin.settings.to_json()))) == pin.settings
    assert pin.tables["gate"] == [{"name": "keys"}]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"1234e56"', "1234e56", "revision = 1.234e+59. Give text, in quotes"),
        ('"0.30"', "0.30", "Give text, in quotes"),
        ('"0"', "0", "Give text, in quotes"),
        ("revision", "revison", "Did you mean revision?"),
        ("[pinned]", "[pined]", "Did you mean pinned?"),
        ("mlx =", "mlx_lm =", "Did you mean mlx-lm?"),
        ("[reference]\n", "", "Move it under [reference]"),
        ("version = 1", "version = 2", "version 2"),
        ("[1, 2]", "[1, true]", "True at position 1"),
        ("[1, 2]", '[1]\nprompt = "a"', "both given"),
        ("[1, 2]", "[1]\nprefill_step = 1.0", "Give a whole number"),
        ("[1, 2]", '[1]\ntrust_remote_code = "false"', "Give true or false"),
        ('"mtp=deep"', '"deep"', "both lazy and deep"),
        ('"keys"', '"keys', "not valid TOML"),
        (PIN_VERSION_1, "", "pins nothing"),
    ],
)
def test_a_faulty_pin_is_refused_by_name(tmp_path, old, new, message):
    with pytest.raises(CacheOracleError, match=f"file.*{re.escape(message)}"):
        read_pin(written(tmp_path, PIN_VERSION_1.replace(old, new)))


def test_a_plan_of_version_1(tmp_path):
    assert read_plan(written(tmp_path, json.dumps(PLAN_VERSION_1))).to_json() == PLAN_VERSION_1
    assert read_plan(written(tmp_path, '{"tokens": [5, 6]}')) == Plan((5, 6), (2,))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2"),
        ({"format": "cacheoracle-dump"}, "not a plan"),
        ({"draft": [1]}, "Did you mean drafts?"),
        ({"accepted": 3}, "from 0 to 2"),
        ({"accepted": True}, "from 0 to 2"),
        ({"prefill_steps": [2]}, "adds up to 2"),
        ({"prefill_steps": [3, 0]}, "at least one token"),
        ({"decoded": None}, "lacks decoded"),
        ({"turn": [7.0, 8]}, "no token id"),
        ({"rollback": "undo"}, "trim or replay"),
    ],
)
def test_a_faulty_plan_is_refused(tmp_path, change, message):
    document = {key: value for key, value in (PLAN_VERSION_1 | change).items() if value is not None}
    with pytest.raises(CacheOracleError, match=re.escape(message)):
        read_plan(written(tmp_path, json.dumps(document)))


@pytest.mark.parametrize("text", ["1,20,3", " 1, 20, 3,", "[1, 20, 3]", "1 20\t3", "1\r\n20\r\n3\r\n"])
def test_tokens_inline_and_in_files(tmp_path, text):
    assert parse_tokens(text) == parse_tokens(str(written(tmp_path, text))) == (1, 20, 3)


@pytest.mark.parametrize(
    "text", ["", "1,,3", "1,024", "7\n1,700", "1,-2", "1.5", "[[1], [2]]", "[1, 2", "1,two", "9" * 5000, "absent.json"]
)
def test_what_is_no_token_list_is_refused(text):
    with pytest.raises(CacheOracleError):
        parse_tokens(text)


def test_a_table_of_tokens_is_not_read_as_one_list(tmp_path):
    with pytest.raises(CacheOracleError, match="several lines"):
        parse_tokens(str(written(tmp_path, "0,504\n1,29\n2,7\n")))


def test_layers():
    assert parse_layers(["35", "0-2,7"]) == {0, 1, 2, 7, 35}


@pytest.mark.parametrize(
    "text",
    [
        "[[1, 20, 3]]",
        '{"input_ids": [[1, 20, 3]], "attention_mask": [[1, 1, 1]]}',
        "tensor([[ 1, 20,\n  3]], device='cuda:0', dtype=torch.int32)",
        "{'input_ids': tensor([[1, 20, 3]]), 'attention_mask': tensor([[1, 1, 1]])}",
        "{'input_ids': [1, 20, 3], 'attention_mask': [1, 1, 1]}",
        "[[ 1 20\n   3]]",
        "array([ 1, 20,  3], dtype=int32)",
        "[np.int64(1), np.int64(20), np.int64(3)]",
        "[\n    1,\n    20,\n    3,\n]\n",
        "\ufeff[1.0, 20.0, 3.0]\r\n",
    ],
)
def test_tokens_as_other_programs_print_them(tmp_path, text):
    assert parse_tokens(str(written(tmp_path, text))) == (1, 20, 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tensor([[1, 2, ..., 8, 9]])", "tolist"),
        ("[[1 2]\n [3 4]]", "2 prompts"),
        ("[1 2, 3]", "not valid JSON"),
        ("[1,024]", "not valid JSON"),
        ('{"tokens": [1], "input_ids": [2]}', "different lists"),
    ],
)
def test_a_printed_list_that_is_not_one_whole_prompt_is_refused(tmp_path, text, message):
    with pytest.raises(CacheOracleError, match=message):
        parse_tokens(str(written(tmp_path, text)))
