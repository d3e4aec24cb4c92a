import numpy as np
import pytest
from series_cases import off_by, tie, write_series

SIDES = "native", "oracle"


def probe(found, name):
    return next(each for each in found["probes"] if each["tensor"] == name)


def test_a_tiers_mean_is_over_its_elements(cli, tmp_path):
    samples = write_series(tmp_path, 4)
    found = cli("sweep", *SIDES, "--json").json
    errors = np.abs([native[name] - oracle[name] for native, oracle in samples for name in native if ".fwd." in name])
    forward = found["tiers"][0]
    assert (forward["tier"], forward["usual"]["elements"]) == ("fwd", errors.size)
    assert forward["usual"]["mean"] == pytest.approx(errors.mean(), rel=1e-4)
    assert forward["usual"]["max"] == errors.max()
    assert (found["verdict"], found["faults"], found["events"]["count"]) == ("different", [], 0)


def test_noise_passes_only_on_request(cli, tmp_path):
    write_series(tmp_path, 2)
    options = [], ["--tolerance", "noise"], ["--atol", "1e-5"], ["--atol", "1e-9"]
    assert [cli("sweep", *SIDES, *each).status for each in options] == [1, 0, 0, 1]


def test_routing_events_are_counted_apart_and_set_no_maximum(cli, tmp_path):
    write_series(tmp_path, 8, {2: tie, 5: tie})
    found = cli("sweep", *SIDES, "--json").json
    assert found["events"] == {"count": 2, "samples": ["batch-2", "batch-5"], "rate": 0.25}
    for name in ("03.agrad.pool", "04.agrad.norm"):
        assert probe(found, name)["usual"]["max"] < 1e-5 < 0.9 < probe(found, name)["after_event"]["max"]
    assert probe(found, "02.fwd.pool")["after_event"] is None
    assert found["faults"] == []
    assert "2 routing events at 03.agrad.pool, in 2 of 8 batches (25%)" in cli("sweep", *SIDES).out


def test_a_fault_in_the_last_batch_is_no_parting(cli, tmp_path):
    write_series(tmp_path, 3, {2: off_by(0.1, "01.fwd.norm")})
    found = cli("sweep", *SIDES, "--json").json
    (fault,) = found["faults"]
    assert (found["parted"], fault["tensor"], fault["samples"]) == (None, "01.fwd.norm", ["batch-2"])
    assert cli("sweep", *SIDES, "--json", "--over", "steps").json["parted"] == "batch-2"


def test_runs_part_after_an_event_and_what_follows_is_no_fault(cli, tmp_path):
    apart = off_by(1e-2, "01.fwd.norm")
    write_series(tmp_path, 6, {2: tie, 3: apart, 5: apart}, prefix="step")
    found = cli("sweep", *SIDES, "--json").json
    assert (found["parted"], found["measured"], found["faults"]) == ("step-3", 3, [])
    assert probe(found, "01.fwd.norm")["usual"]["max"] < 1e-5
    assert "The runs diverge at step-3, straight after the routing event in step-2." in cli("sweep", *SIDES).out


def test_a_bug_that_first_fires_late_is_a_fault_and_no_drift(cli, tmp_path):
    bug = off_by(0.3, "04.agrad.norm")
    write_series(tmp_path, 6, {1: tie, 3: bug, 4: bug, 5: off_by(1e-2, "01.fwd.norm")}, prefix="step")
    found = cli("sweep", *SIDES, "--json").json
    (fault,) = found["faults"]
    assert (fault["tensor"], fault["area_wide"], fault["samples"]) == ("04.agrad.norm", True, ["step-3", "step-4"])
    assert found["parted"] == "step-5"


def test_runs_that_come_together_again_have_not_parted(cli, tmp_path):
    write_series(tmp_path, 4, {1: off_by(0.1, "01.fwd.norm")}, prefix="step")
    found = cli("sweep", *SIDES, "--json").json
    assert (found["parted"], found["measured"], found["faults"][0]["samples"]) == (None, 4, ["step-1"])
    assert probe(found, "01.fwd.norm")["usual"]["max_in"] == "step-1"


def test_runs_that_never_agreed_are_not_said_to_part(cli, tmp_path):
    write_series(tmp_path, 3, dict.fromkeys(range(3), off_by(0.1, "01.fwd.norm")), prefix="step")
    assert "The forward pass differs from step-0 on." in cli("sweep", *SIDES).out
    assert cli("sweep", *SIDES, "--json").json["parted"] == "step-0"


def test_the_page_plots_each_tier_and_marks_the_event_and_the_parting(cli, tmp_path):
    write_series(tmp_path, 4, {2: tie, 3: off_by(1e-2, "01.fwd.norm")}, prefix="step <b>")
    assert cli("sweep", *SIDES, "--html", "sweep.html").status == 1
    page = (tmp_path / "sweep.html").read_text()
    assert (page.count('<path class="trace"'), page.count("<circle"), page.count('<path class="event"')) == (3, 12, 1)
    assert ">the runs diverge</text>" in page
    assert "step &lt;b&gt;-2" in page
    assert "step <b>" not in page
