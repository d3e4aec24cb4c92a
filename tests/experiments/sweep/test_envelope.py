import json
from pathlib import Path

import numpy as np
import pytest
from report_cases import judged
from series_cases import off_by, probes, tie, write_series

from cacheoracle.errors import CacheOracleError
from cacheoracle.experiments.sweep.envelope import Bounds, breaches, read_envelope
from cacheoracle.judge.verdict import judge
from cacheoracle.tensors.dump import Dump, Tensor

SIDES = "native", "oracle"
VERSION_1 = Path(__file__).with_name("envelope-v1.json")


def outside(*changes):
    native, oracle = probes(99)
    for change in changes:
        change(native)
    return breaches(judged(native, oracle, explain=True), read_envelope(VERSION_1))


def test_version_1_is_read():
    envelope = read_envelope(VERSION_1)
    assert (envelope.margin, envelope.samples, envelope.allowed_events(6)) == (2, 8, 3)
    assert envelope.probes[None, "03.agrad.pool"].after_event == Bounds(3.0, 0.2)


def test_noise_and_an_event_lie_inside():
    assert outside() == outside(tie) == []


def test_an_events_allowance_does_not_cover_a_smaller_error_everywhere():
    assert outside(off_by(1e-3, "03.agrad.pool"))[0].startswith("03.agrad.pool: the largest error is")


def test_an_event_does_not_cover_what_comes_before_it():
    def nudge(native):
        native["01.fwd.norm"] *= np.float32(1 + 5e-7)

    assert [breach.partition(":")[0] for breach in outside(tie, nudge)] == ["01.fwd.norm"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda native: native["02.fwd.pool"].put(3, np.nan), "02.fwd.pool: a NaN or an infinity differs."),
        (lambda native: native.pop("05.grad.gain"), "05.grad.gain is in the envelope, but was not compared."),
    ],
)
def test_what_no_number_covers_is_a_breach(change, message):
    assert outside(change) == [message]


def test_a_probe_that_is_not_listed_must_be_equal():
    native, oracle = probes(99)
    for zero, count in ((0.0, 0), (-0.0, 1)):
        result = judged(native | {"06.new": np.float32([zero])}, oracle | {"06.new": np.float32([0])})
        assert len(breaches(result, read_envelope(VERSION_1))) == count


def test_an_envelope_without_stages_covers_a_dump_with_one():
    sides = (Dump("", [Tensor.of(*each, stage="cold") for each in side.items()]) for side in probes(99))
    assert breaches(judge(*sides), read_envelope(VERSION_1)) == []


def test_a_measured_envelope_passes_its_series_and_fails_a_worse_one(cli, tmp_path):
    write_series(tmp_path, 8, {2: tie})
    assert cli("sweep", *SIDES, "--write-envelope", "envelope.json", "--margin", "1").status == 1
    assert cli("sweep", *SIDES, "--envelope", "envelope.json", "--json").json["verdict"] == "within-tolerance"
    write_series(tmp_path, 8, {2: tie, 4: off_by(1e-5, "05.grad.gain")})
    ran = cli("sweep", *SIDES, "--envelope", "envelope.json")
    assert ran.status == 1
    assert "batch-4: 05.grad.gain: the largest error" in ran.out


def test_events_may_not_fire_much_more_often(cli, tmp_path):
    write_series(tmp_path, 6, dict.fromkeys(range(4), tie))
    found = cli("sweep", *SIDES, "--envelope", VERSION_1, "--json").json
    assert found["breaches"] == ["Routing events fire in 4 of 6; the envelope allows 3."]
    assert found["verdict"] == "different"


def test_an_envelope_around_a_fault_comes_with_a_warning(cli, tmp_path):
    write_series(tmp_path, 2, {1: off_by(0.1, "04.agrad.norm")})
    assert "includes more than noise from batch-1" in cli("sweep", *SIDES, "--write-envelope", "envelope.json").out


def test_none_is_written_around_a_nan(cli, tmp_path):
    write_series(tmp_path, 2, {1: lambda native: native["02.fwd.pool"].put(3, np.nan)})
    ran = cli("sweep", *SIDES, "--write-envelope", "envelope.json")
    assert (ran.status, (tmp_path / "envelope.json").exists()) == (2, False)


def test_another_file_is_never_replaced_by_an_envelope(cli, tmp_path):
    write_series(tmp_path, 1)
    (tmp_path / "config.json").write_text("{}")
    assert cli("sweep", *SIDES, "--write-envelope", "config.json").status == 2
    assert (tmp_path / "config.json").read_text() == "{}"
    assert [cli("sweep", *SIDES, "--write-envelope", "envelope.json").status for _ in range(2)] == [1, 1]


@pytest.mark.parametrize("options", [["--margin", "3"], ["--envelope", VERSION_1, "--atol", "1"]])
def test_options_that_would_be_ignored_are_refused(cli, tmp_path, options):
    write_series(tmp_path, 1)
    assert cli("sweep", *SIDES, *options).status == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": "other"}, "is not an envelope"),
        ({"version": 2}, "Upgrade cacheoracle"),
        ({"margin": float("nan")}, "has margin = nan"),
        ({"samples": 0}, "has samples = 0"),
        ({"probes": []}, "lists no probes"),
        ({"probes": [{"tensor": "x"}] * 2}, "lists x twice"),
        ({"probes": [{"tensor": "x", "usal": None}]}, "unknown key 'usal'"),
        ({"probes": [{"tensor": "x", "usual": {"max_error": "1e-3"}}]}, "probes 1: usual has max_error = '1e-3'"),
    ],
)
def test_a_damaged_envelope_is_refused(tmp_path, changes, message):
    (path := tmp_path / "envelope.json").write_text(json.dumps(json.loads(VERSION_1.read_text()) | changes))
    with pytest.raises(CacheOracleError, match=message):
        read_envelope(path)
