"""`pack` with an engine's command, and with dumps that exist."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

ENGINE = shlex.join([sys.executable, "-S", str(Path(__file__).with_name("toy_engine.py")), "{batches}"])
TOKENS = "5,9,2,7,11,3,8,6"


@pytest.fixture
def pack(cli):
    return lambda fault, *options: cli("invariance", "--engine", f"{ENGINE} {fault}", "--tokens", TOKENS, *options)


def test_a_sound_engine_passes_every_check(pack):
    ran = pack("", "--json")
    (experiment,) = ran.json["experiments"]
    assert (ran.status, experiment["facts"]["lengths"]) == (0, [8, 4, 13])
    assert [check["passed"] for check in experiment["checks"]] == [True] * 13


@pytest.mark.parametrize(
    ("fault", "blamed"),
    [
        ("row-count", ["row-count"]),
        ("slot", ["slot"]),
        ("neighbours", ["neighbours"]),
        ("padding-length", ["padding-length"]),
        ("pad-token", ["padding-length", "pad-token"]),
    ],
)
def test_the_factor_is_found(pack, fault, blamed):
    (experiment,) = pack(fault, "--json").json["experiments"]
    assert experiment["blamed"] == blamed
    assert (experiment["first"]["tensor"], experiment["first"]["index"]) == ("layers.1.keys", [0, 0, 2, 1])


@pytest.mark.parametrize(
    ("fault", "words"),
    [("residue", "A3 did not repeat A1"), ("drift", "A2 and A3 did not"), ("weights", "lora"), ("nan", "1 NaN")],
)
def test_other_faults(pack, fault, words):
    ran = pack(fault)
    assert ran.status == 1
    assert words in " ".join(ran.out.split())


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("one-zero-row", "has 1 row for 10 tokens"),
        ("last-row", "has 1 row for 10 tokens"),
        ("no-decode", "has 8 rows for 10 tokens"),
        ("whole-buffer", "has 32 rows for 10 tokens"),
        ("zeros", "layers.0.keys is the same"),
        ("one-layer-of-zeros", "layers.1.keys is the same"),
        ("no-tokens", "layers.0.keys is the same"),
    ],
)
def test_an_engine_that_does_not_dump_its_requests_fails(pack, fault, words):
    ran = pack(fault)
    assert ran.status == 1 and words in " ".join(ran.out.split())


def test_a_sliding_window_is_a_right_length(pack):
    assert pack("window").status == 0


def test_existing_dumps_of_one_cache_or_of_zeros_fail(cli, dumps):
    for phase in ("A1", "A2", "B", "A3"):
        shutil.copytree(dumps / phase / "long", dumps / phase / "short", dirs_exist_ok=True)
        Path("single", phase).mkdir(parents=True)
        np.save(f"single/{phase}/layers.0.keys.npy", np.zeros((1, 1, 2, 4), np.float32))
    assert cli("invariance", "--runs", dumps).status == cli("invariance", "--runs", "single").status == 1


def test_weights_without_digests_are_said_to_be_unchecked(pack):
    ran = pack("no-digests")
    assert ran.status == 0
    assert "did not judge whether the weights" in ran.out


def test_version_1_of_what_the_engine_is_told(cli):
    Path("requests.json").write_text("[[1, 2, 3], [4]]")
    cli("invariance", "--engine", "cp {batches} told.json", "--requests", "requests.json")
    told = json.loads(Path("told.json").read_text())
    assert (told["format"], told["version"]) == ("cacheoracle-batches", 1)
    assert [(batch["pad_token"], batch["decoded"]) for batch in told["batches"]] == [(0, [3, 2])] * 7
    phases = [
        [(Path(each["out"]).parent.name, each["tokens"]) for each in batch["requests"]] for batch in told["batches"]
    ]
    assert phases == [
        [("A1", [1, 2, 3])],
        [("A1", [4])],
        [("A2", [1, 2, 3])],
        [("A2", [4])],
        [("B", [1, 2, 3]), ("B", [4])],
        [("A3", [1, 2, 3])],
        [("A3", [4])],
    ]


def test_a_tolerance(pack):
    assert pack("slight").status == 1
    ran = pack("slight", "--atol", 1e-4)
    assert ran.status == 0
    assert "within tolerance; bits differ from layers.1.keys at position 2" in ran.out


def test_the_sides_of_a_difference_can_be_kept_for_diff(pack, cli):
    assert pack("slot", "--dump").status == 1
    assert cli("diff", "invariance/pack/native", "invariance/pack/oracle", "--json").json["differing"] == 1


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("true {batches}", "wrote nothing for A1/request-0"),
        ("sh -c 'echo no such kernel; exit 3' {batches}", "status 3. Its last output: no such kernel"),
        ("./absent-engine {batches}", "absent-engine"),
        ("sh -c 'sleep 60' {batches}", "1 s"),
    ],
)
def test_an_engine_that_fails_is_not_completed(cli, command, words):
    ran = cli("invariance", "--engine", command, "--tokens", TOKENS, "--timeout", 1, "--json")
    assert (ran.status, ran.json["completed"], ran.json["passed"]) == (2, False, False)
    assert words in ran.json["experiments"][0]["reason"]


@pytest.fixture
def dumps(tmp_path):
    keys = np.random.default_rng(0).normal(size=(2, 1, 2, 6, 4)).astype(np.float32)
    for phase in ("A1", "A2", "B", "A3"):
        for name, rows in zip(("short", "long"), (keys[0, :, :, :4], keys[1]), strict=True):
            (tmp_path / "runs" / phase / name).mkdir(parents=True)
            np.save(tmp_path / "runs" / phase / name / "layers.0.keys.npy", rows)
            np.save(tmp_path / "runs" / phase / name / "layers.0.values.npy", -rows)
    return tmp_path / "runs"


def test_dumps_that_exist(cli, dumps):
    assert cli("invariance", "pack", "--runs", dumps).status == 0
    file = dumps / "B/short/layers.0.values.npy"
    values = np.load(file)
    values[0, 1, 3, 2] += 1
    np.save(file, values)
    ran = cli("invariance", "pack", "--runs", dumps)
    assert ran.status == 1
    assert "B equals A1 for short" in ran.out
    assert "layers.0.values at position 3" in ran.out


def test_each_phase_may_be_one_dump(cli, dumps):
    for phase in ("A1", "A2", "B", "A3"):
        shutil.copytree(dumps / phase / "long", Path("single", phase))
    assert cli("invariance", "--runs", "single").status == 0
    Path("single/B/layers.0.values.npy").unlink()
    assert cli("invariance", "--runs", "single").status == 1


def test_headerless_dumps_take_the_dtype(cli):
    for phase in ("A1", "A2", "B", "A3"):
        Path("raw", phase).mkdir(parents=True)
        np.array([1, 2, 3, 4 + (phase == "B")], np.float16).tofile(f"raw/{phase}/logits.bin")
    first = cli("invariance", "--runs", "raw", "--dtype", "float16", "--json").json["experiments"][0]["first"]
    assert (first["index"], first["a"], first["b"]) == ([3], "0x4500", "0x4400")


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda root: shutil.rmtree(root / "A3"), "no folder A3"),
        (lambda root: shutil.rmtree(root / "B/long"), "only one has long"),
        (lambda root: (shutil.rmtree(root / "B"), (root / "B").symlink_to(root / "A1")), "the same folder"),
        (lambda root: (root / "weights.json").write_text(json.dumps({"before": "a"})), "has no after"),
    ],
)
def test_dumps_that_prove_nothing(cli, dumps, spoil, words):
    spoil(dumps)
    ran = cli("invariance", "--runs", dumps, "--json")
    assert (ran.status, ran.json["passed"]) == (2, False)
    assert words in ran.json["experiments"][0]["reason"]
