"""What a foreign folder may hold beside its tensors, and how its stages are told."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from foreign_files import assert_identical, assert_refused, cache, write_bare, write_named


@pytest.fixture
def diff(cli):
    write_named("oracle/cache.safetensors", cache())
    write_bare(cache())
    return lambda *flags: cli("diff", "native", "oracle", "--json", *flags)


def test_litter_and_logs_are_passed_over(diff):
    for name in (".DS_Store", "._keys0.f32", "__MACOSX/keys9.f32", "Thumbs.db", "run.log", ".k9.f32.partial", "a.json"):
        Path("native", name).parent.mkdir(exist_ok=True)
        Path("native", name).write_bytes(b"\0\5\x16")
    ran = diff()
    assert_identical(ran, 6)
    assert not any("Not read" in note for note in ran.json["notes"])


def test_text_of_an_unknown_kind_is_named(diff):
    Path("native/blob.xyz").write_text("0.5")
    assert "blob.xyz" in diff().json["notes"][0]


@pytest.mark.parametrize(("name", "mention"), [("kv.pkl", "pickle"), ("kv.tar.gz", "Unpack"), ("kv.h5", "not read")])
def test_other_formats_are_refused_unless_ignored(diff, name, mention):
    Path("native", name).write_bytes(b"data")
    assert_refused(diff(), name, mention)
    assert_identical(diff("--ignore", "kv.*"), 6)


@pytest.mark.parametrize("glob", ["keys2.f32", "KEYS2", "native/keys2.f32", "layers.2.keys"])
def test_ignore_takes_a_file_or_a_tensor(diff, glob):
    assert_identical(diff("--ignore", glob), 5)


def test_ignoring_everything_is_no_pass(diff):
    assert_refused(diff("--ignore", "*.f32"), "--ignore")
    assert_refused(diff("--ignore", "layers.*"), "--ignore")


@pytest.mark.parametrize(
    ("link", "target"), [("keys0.f32", "../moved"), ("more", "../oracle"), ("tokens.json", "../x")]
)
def test_a_link_out_of_the_folder_is_refused(diff, link, target):
    Path("native/keys0.f32").rename("moved")
    Path("native", link).symlink_to(target)
    assert_refused(diff(), link, "outside")


def test_links_inside_the_folder_are_read_once(diff):
    Path("native/keys0.f32").rename("native/.blob")
    Path("native/keys0.f32").symlink_to(".blob")
    Path("native/again").symlink_to(".")
    assert_identical(diff(), 6)


def test_a_pipe_is_refused_without_waiting_for_it(diff):
    os.mkfifo("native/keys5.f32")
    assert_refused(diff(), "keys5.f32", "no regular file")


def test_a_lone_file_takes_its_layer_from_its_folder(cli, diff):
    write_bare(cache(), "nested/layer_{layer}/{r}.f32")
    assert_identical(cli("diff", "nested", "oracle", "--json"), 6)
    assert_identical(cli("diff", "nested/layer_2/v.f32", "oracle", "--json"), 1)


def test_stage_names_the_unstaged_and_selects_among_several(cli):
    for seed, stage in enumerate(("cold", "warm")):
        write_named(f"staged/{stage}.safetensors", cache(seed=seed))
    write_bare(cache(seed=1), "plain/{r}{layer}.f32")
    for sides in (("plain", "staged"), ("staged", "plain")):
        assert_refused(cli("diff", *sides), "--stage")
        assert_identical(cli("diff", *sides, "--stage", "warm", "--complete", "--json"), 6)
        assert cli("diff", *sides, "--stage", "cold").status == 1
        assert_refused(cli("diff", *sides, "--stage", "reopen"), "no stage reopen")


def test_files_that_use_the_same_names_are_told_apart(cli):
    Path("steps").mkdir()
    for step in (1, 2):
        np.savez(f"steps/step{step}.npz", loss=np.float32(step))
    assert [entry["tensor"] for entry in cli("inspect", "steps", "--json").json["tensors"]] == [
        "step1/loss",
        "step2/loss",
    ]


@pytest.mark.parametrize("text", ["[1, 2, 3]", "[[1, 2, 3]]", '{"input_ids": [1.0, 2.0, 3.0]}', "\ufeff[1,\r\n2, 3]"])
def test_tokens_are_compared(diff, text):
    Path("native/tokens.json").write_text(text)
    Path("oracle/tokens.json").write_text("[1, 2, 3]")
    assert_identical(diff(), 6)
    Path("oracle/tokens.json").write_text("[1, 2, 4]")
    assert diff().json["tokens"]["position"] == 2


@pytest.mark.parametrize(
    "state",
    [
        {"layers.1.offset": 4},
        {"offset": 4},
        {"layers": [{"offset": 5}, {"offset": 4}]},
        {"layers": {"1": {"offset": 4.0}}},
        {"cold-prefill": {"layers.1.offset": 4}},
    ],
)
def test_state_is_compared_in_each_form(diff, state):
    Path("oracle/state.json").write_text('{"layers.1.offset": 5}')
    Path("native/state.json").write_text(json.dumps(state))
    for flags in ([], ["--stage", "cold-prefill"]):
        ran = diff(*flags)
        assert ran.status == 1
        assert [(each["a"], each["b"]) for each in ran.json["state"]["differences"]] == [(4, 5)]


@pytest.mark.parametrize(
    ("name", "texts"),
    [
        ("tokens.json", ["[]", '["1"]', "[1, -2]", "[1.5]", "[true]", "[[1], [2]]", '"text"', "[1,", '{"a": [1]}']),
        ("config.json", ["[]", '{"head_dim": "64"}', '{"rope_theta": NaN}', '{"text_config": {"head_dim": -1}}']),
        (
            "state.json",
            ["[1]", '{"offset": "46"}', '{"offset": [1.5]}', '{"a.b": 1, "a": {"b": 2}}', '{"a": 1, "a": 1}'],
        ),
    ],
)
def test_bad_sidecars_are_refused(diff, name, texts):
    for text in texts:
        Path("native", name).write_text(text)
        assert_refused(diff(), f"native/{name}")


@pytest.mark.parametrize(
    "text",
    ["# the prompt\n1, 2, 3\n", "1\n2  # BOS was 1\n3", "// ids\n[1, 2, 3]", '# a\n{"text": "# b", "ids": [1, 2, 3]}'],
)
def test_a_token_file_may_have_comments(diff, text):
    Path("native/tokens.json").write_text(text)
    Path("oracle/tokens.json").write_text("[1, 2, 3]")
    assert_identical(diff(), 6)
