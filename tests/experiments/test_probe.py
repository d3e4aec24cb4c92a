from pathlib import Path

import numpy as np
import pytest

SHAPE, PLACE = (1, 2, 46, 256), (0, 1, 0, 2)
FILE = Path("native/cold-prefill-key35.f32")
PROBE = "probe", "native/", "--shape", "1,2,46,256", "--dtype", "bfloat16"


@pytest.fixture
def export(cli):
    """The founding case's file: bfloat16 keys widened to float32, with one -0.0."""
    bits = np.random.default_rng(0).standard_normal(SHAPE, np.float32).view(np.uint32) & 0xFFFF0000
    bits[PLACE] = 0x80000000
    FILE.parent.mkdir()
    bits.tofile(FILE)
    return bits


def test_a_deep_probe_is_a_measurement_and_a_lazy_one_is_identical(cli, export):
    assert cli(*PROBE, "--policy", "deep", "--dump").status == 0
    ran = cli("diff", "native/", "probe/", "--json")
    assert (ran.status, ran.json["verdict"], ran.json["differing"]) == (3, "measurement", 1)
    assert [ran.json["first"][key] for key in ("index", "a", "b")] == [list(PLACE), "0x80000000", "0x00000000"]
    assert "is a probe" in cli("diff", "native/", "probe/").out.splitlines()[0]
    assert cli("verify", "probe").status == 0
    assert cli(*PROBE, "--policy", "lazy", "--dump").status == 0
    assert cli("diff", "native/", "probe/").status == 0


@pytest.mark.parametrize("policy", ["deep", "lazy"])
def test_one_flipped_bit_differs_even_if_it_is_that_sign(cli, export, policy):
    cli(*PROBE, "--policy", policy, "--dump")
    for index, bit in [(PLACE, 31), (PLACE, 0), (PLACE, 16), ((0, 0, 45, 255), 3), ((0, 1, 7, 0), 31)]:
        flipped = export.copy()
        flipped[index] ^= 1 << bit
        flipped.tofile(FILE)
        ran = cli("diff", "native/", "probe/", "--json")
        assert (ran.status, ran.json["first"]["index"]) == (1, list(index))


def test_every_combination_is_tried_and_only_clones_change_the_zero(cli, export):
    found = {
        (each["dtype"], each["policy"], each["restore"]): (
            each["changed_by_snapshot"]["negative_zero"],
            each["changed_by_restore"]["total"],
            all(each["intact"].values()),
        )
        for each in cli(*PROBE, "--json").json["combinations"]
    }
    assert found == {
        (dtype, policy, restore): (policy == "deep", policy != "deep" and restore == "clone", True)
        for dtype in ("bfloat16", "float32")
        for policy in ("raw", "lazy", "deep")
        for restore in ("share", "clone")
    }


@pytest.mark.parametrize(
    ("function", "fault", "damaged"),
    [
        ("snapshot_array", lambda array, policy: array, {"bank"}),
        ("restore_array", lambda array, clone: array, {"bank"}),
        ("copy_entry", lambda entry, change: entry, {"source", "bank", "offsets"}),
    ],
)
def test_a_bank_that_shares_what_is_written_to_fails(cli, export, monkeypatch, function, fault, damaged):
    monkeypatch.setattr(f"cacheoracle.reference.mlx.snapshot_check.{function}", fault)
    ran = cli(*PROBE, "--json")
    assert ran.status == 1
    assert {
        part for each in ran.json["combinations"] for part, intact in each["intact"].items() if not intact
    } == damaged


def test_narrowing_that_loses_a_bit_is_refused(cli, export):
    export[0, 0, 3, 4] |= 1
    export.tofile(FILE)
    ran = cli(*PROBE, "--dump")
    assert (ran.status, "[0, 0, 3, 4]" in ran.err, Path("probe").exists()) == (2, True, False)


def test_a_headerless_file_needs_a_shape(cli, export):
    ran = cli("probe", "native/")
    assert (ran.status, "--shape" in ran.err) == (2, True)


def test_a_models_dump_is_probed_by_group_and_never_replaced(cli):
    cli("prefill", "--layer", "34-35", "--dump")
    ran = cli("probe", "oracle", "--dump", "oracle")
    assert (ran.status, "never replaces" in ran.err) == (2, True)
    for policy, status in (("recurrent=deep", 0), ("attention=deep", 3)):
        assert cli("probe", "oracle", "--policy", policy, "--dump", "--json").json["installed"] == 4
        assert cli("diff", "probe", "oracle").status == status
