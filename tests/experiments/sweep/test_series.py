import shutil

import numpy as np
import pytest
from series_cases import probes, save, write_series

from cacheoracle.experiments.recorder import Recorder

SIDES = "native", "oracle"


def refused(cli, *options):
    ran = cli("sweep", *SIDES, *options)
    assert ran.status == 2
    return ran.err


def record(path, value, **facts):
    recorder = Recorder(**facts)
    recorder.forward("x", np.full(4, value + 1, np.float32))
    recorder.write(path)


@pytest.fixture
def recorded(tmp_path):
    for side in SIDES:
        for step in range(3):
            record(tmp_path / side / f"step-{step}", step, run=side, step=step)
    return tmp_path / "native"


def test_samples_are_in_natural_order_and_pair_by_their_numbers(cli, tmp_path):
    for sample in (10, 2, 1):
        native, oracle = probes(sample)
        save(tmp_path / "native" / f"it_{sample}", native)
        (tmp_path / "oracle").mkdir(exist_ok=True)
        np.savez(tmp_path / "oracle" / f"step-{sample:03}.npz", **oracle)
    (tmp_path / "native" / "train.log").write_text("loss 1.5")
    samples = cli("sweep", *SIDES, "--json").json["samples"]
    assert [sample["name"] for sample in samples] == ["step-001", "step-002", "step-010"]
    assert all(sample["relative_error"]["fwd"] < 1e-6 for sample in samples)


def test_equal_series_pass_and_a_shorter_native_says_so(cli, recorded):
    assert cli("sweep", *SIDES).out.startswith("IDENTICAL  every bit is equal in 3 steps (1 probe each)")
    shutil.rmtree(recorded / "step-2")
    ran = cli("sweep", *SIDES)
    assert (ran.status, cli("sweep", *SIDES, "--complete").status) == (0, 1)
    assert "1 step only in oracle" in ran.out


def test_a_step_left_over_from_another_run_is_refused(cli, recorded):
    record(recorded / "step-2", 2, run="yesterday", step=2)
    assert "mixes runs: 'run' is native in native/step-0, but yesterday in native/step-2" in refused(cli)


@pytest.mark.parametrize(
    "change",
    [
        lambda native: native.pop("02.fwd.pool"),
        lambda native: native.update({"02.fwd.pool": native["02.fwd.pool"].astype(np.float64)}),
    ],
)
def test_bare_folders_with_other_probes_are_refused(cli, tmp_path, change):
    write_series(tmp_path, 3, {2: change})
    assert "mixes runs: the probe 02.fwd.pool" in refused(cli)


def test_a_copied_dump_is_refused(cli, recorded):
    shutil.rmtree(recorded / "step-2")
    shutil.copytree(recorded / "step-1", recorded / "step-2")
    assert "have the same run id, so the series would count one sample twice" in refused(cli)


def test_a_step_recorded_twice_is_refused(cli, recorded):
    record(recorded / "step-2", 2, run="native", step=1)
    assert "are both step 1" in refused(cli)


def test_steps_that_do_not_correspond_are_refused(cli, recorded):
    record(recorded / "step-2", 2, run="native", step=7)
    assert "records step 7, but oracle/step-2 records step 2" in refused(cli)


def test_bare_copies_are_refused_until_they_are_left_out(cli, tmp_path):
    write_series(tmp_path, 2)
    for side in SIDES:
        shutil.copytree(tmp_path / side / "batch-1", tmp_path / side / "batch-1 copy")
    assert "hold the same bits in every probe" in refused(cli)
    assert cli("sweep", *SIDES, "--ignore", "* copy", "--json").json["compared"] == 2


def test_a_number_spelled_twice_is_refused(cli, tmp_path):
    write_series(tmp_path, 2)
    save(tmp_path / "native" / "batch-01", probes(5)[0])
    assert "have the same number" in refused(cli)


def test_a_run_that_blew_up_is_reported_and_not_refused(cli, tmp_path):
    def blow_up(native):
        native.update({name: np.full_like(array, np.nan) for name, array in native.items()})

    write_series(tmp_path, 4, {2: blow_up, 3: blow_up}, prefix="step")
    found = cli("sweep", *SIDES, "--json").json
    assert (found["verdict"], found["parted"], found["faults"][0]["id"]) == ("different", "step-2", "non-finite")


def test_what_is_no_series_is_refused(cli, recorded, tmp_path):
    (tmp_path / "empty").mkdir()
    for path, message in (("nowhere", "does not exist"), ("empty", "no dumps"), ("native/step-0", "a single dump")):
        ran = cli("sweep", path, "oracle")
        assert (ran.status, message in ran.err) == (2, True)
    record(recorded / "step-3", 3, run="native", step=3)
    assert "native/step-3 has no counterpart" in refused(cli)
