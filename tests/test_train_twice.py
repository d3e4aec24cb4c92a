"""The worked example, held against what NumPy alone reads from its dumps."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

train = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "train_twice.py"))["train"]
SIDES = "numpy", "mlx"


def sides_of(folder, sample):
    return [load_file(next((folder / side / sample).glob("*.safetensors"))) for side in SIDES]


def pooling_differs(folder, sample):
    ours, theirs = (side["agrad.pool"] != 0 for side in sides_of(folder, sample))
    return bool((ours != theirs).any())


def forward_error(folder, sample):
    ours, theirs = (side["fwd.norm"] for side in sides_of(folder, sample))
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


def test_an_honest_port_has_events_and_no_fault_and_parts_after_them(cli, tmp_path):
    train(tmp_path, steps=40)
    found = cli("sweep", *SIDES, "--json", "--write-envelope", "envelope.json").json
    names = [sample["name"] for sample in found["samples"]]
    together = names[: found["measured"]]
    assert found["events"]["samples"] == [name for name in together if pooling_differs(tmp_path, name)] != []
    assert found["faults"] == []
    # Rounding decides when the ties fall, so on another processor the runs may stay together to the end.
    assert found["parted"] == [*names, None][len(together)]
    assert max(forward_error(tmp_path, name) for name in together) < 1e-4
    assert not found["parted"] or forward_error(tmp_path, found["parted"]) > 3 * forward_error(tmp_path, names[0])
    assert (tmp_path / "envelope.json").exists()


def test_the_envelope_of_an_honest_port_fails_the_bug(cli, tmp_path):
    train(tmp_path, steps=12, batches=True)
    cli("sweep", *SIDES, "--write-envelope", "envelope.json")
    assert cli("sweep", *SIDES, "--envelope", "envelope.json").status == 0
    train(tmp_path, steps=12, batches=True, bug=True)
    found = cli("sweep", *SIDES, "--envelope", "envelope.json", "--json").json
    assert found["breaches"][0].startswith("batch-000: agrad.norm")


@pytest.mark.parametrize("seed", [0, 1])
def test_a_formula_bug_is_area_wide_at_its_probe(cli, tmp_path, seed):
    train(tmp_path, steps=4, seed=seed, bug=True)
    found = cli("sweep", *SIDES, "--json").json
    (fault,) = found["faults"]
    assert (fault["tensor"], fault["area_wide"], found["parted"]) == ("agrad.norm", True, "step-001")
    assert "Widespread error arises at agrad.norm in step-000" in cli("sweep", *SIDES).out
