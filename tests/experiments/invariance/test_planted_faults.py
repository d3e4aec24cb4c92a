"""Each experiment fails for a fault of its kind, and names the place. The prompt has 12 tokens."""

import pytest


def only(ran):
    (experiment,) = ran.json["experiments"]
    return experiment


def failed(experiment):
    return [check["name"] for check in experiment["checks"] if check["passed"] is False]


@pytest.mark.parametrize(
    ("name", "fault", "tensor", "position"),
    [
        ("repeat", "ProcessDependent", "layers.1.values", 3),
        ("pack", "PaddingUnmasked", "layers.1.keys", 11),
        ("chunk", "ChunkRestartsPositions", "layers.1.keys", 6),
        ("decode", "StepOffByOne", "layers.1.keys", 12),
        ("rollback", "TrimKeepsTheWrongRow", "layers.1.values", 13),
        ("rollback", "TrimZeroesAcceptedRow", "layers.1.values", 13),
        ("restore", "RestoreSharesBuffers", "layers.0.keys", 10),
        ("causal", "Unmasked", "layers.1.keys", 0),
        ("causal", "UnmaskedAtAnOffset", "hidden", 8),
        ("observer", "SnapshotWritesToTheCache", "layers.0.values", 2),
        ("observer", "FusedUnlessProbed", "layers.1.values", 0),
    ],
)
@pytest.mark.cpu
def test_a_planted_fault_fails_its_experiment_at_its_place(invariance, name, fault, tensor, position):
    ran = invariance(name, "--json", fault=fault)
    experiment = only(ran)
    assert (ran.status, ran.json["verdict"]) == (1, "different")
    assert (experiment["completed"], experiment["passed"], experiment["bitwise"]) == (True, False, False)
    assert (experiment["first"]["tensor"], experiment["first"]["position"]) == (tensor, position)


@pytest.mark.parametrize(
    ("name", "fault", "cause"),
    [("decode", "StepOffByOne", "rope-offset"), ("chunk", "ChunkRestartsPositions", "rope-offset")],
)
def test_the_cause_is_named(invariance, name, fault, cause):
    assert only(invariance(name, "--json", fault=fault))["causes"][0]["id"] == cause


def test_a_leak_is_called_one(invariance):
    assert [cause["id"] for cause in only(invariance("causal", "--json", fault="Unmasked"))["causes"]] == [
        "causal-leak"
    ]


def test_a_runtime_that_never_repeats_itself_is_not_accused_of_a_leak(invariance):
    experiment = only(invariance("causal", "--json", fault="Drifting"))
    assert not experiment["passed"]
    assert "causal-leak" not in [cause["id"] for cause in experiment["causes"]]
    assert "same run twice differs" in experiment["notes"][0]


def test_a_short_trim_shows_in_the_offset(invariance):
    ran = invariance("rollback", fault="TrimsTooLittle")
    assert ran.status == 1
    assert "layers.1.offset is 13, not 12" in ran.out


def test_what_follows_a_bad_rollback_is_no_further_cause(invariance):
    experiment = only(invariance("rollback", "--json", fault="TrimsTooLittle"))
    assert [cause["id"] for cause in experiment["causes"]] == ["stale-rows"]
    assert (experiment["first"]["tensor"], experiment["first"]["position"]) == ("layers.1.keys", 12)


def test_recurrent_state_that_keeps_rejected_drafts(invariance):
    experiment = only(invariance("rollback", "--json", family="qwen3_next", fault="RecurrentStateNotRolledBack"))
    assert (experiment["first"]["stage"], experiment["first"]["tensor"]) == ("verify", "layers.0.state.0")


def test_a_fault_of_decode_is_not_laid_on_rollback(invariance):
    """With two drafts one is accepted, and a forward of that one alone takes the faulty path."""
    experiment = only(invariance("rollback", "--drafts", 2, "--json", fault="StepOffByOne"))
    assert [check["passed"] for check in experiment["checks"]] == [True, True, None]


def test_shared_buffers_spoil_both_the_bank_and_the_other_borrower(invariance):
    assert failed(only(invariance("restore", "--json", fault="RestoreSharesBuffers"))) == [
        "the bank keeps its hashes while a borrower writes",
        "warm equals cold",
    ]


@pytest.mark.parametrize(
    ("name", "fault"),
    [("chunk", "ChunkRestartsPositions"), ("decode", "StepOffByOne"), ("rollback", "TrimZeroesAcceptedRow")],
)
def test_on_any_device_a_fault_is_not_taken_for_rounding(invariance, name, fault):
    experiment = only(invariance(name, "--json", fault=fault))
    assert (experiment["status"], experiment["rounding_only"]) == ("failed", False)


def test_a_snapshot_that_follows_its_source(invariance):
    assert failed(only(invariance("restore", "--json", fault="SnapshotIsTheCache"))) == ["warm equals cold"]


@pytest.mark.parametrize(
    ("fault", "factor"),
    [
        ("RowCountScale", "row-count"),
        ("SlotBias", "slot"),
        ("BatchWideMaximum", "neighbours"),
        ("PaddingUnmasked", "padding-length"),
    ],
)
def test_pack_blames_the_one_factor(invariance, fault, factor):
    experiment = only(ran := invariance("pack", "--json", fault=fault))
    assert experiment["blamed"] == [factor]
    assert not experiment["rounding_only"]
    if ran.json["provenance"]["device"] == "cpu":  # elsewhere, rounding comes first
        assert [each["first"]["layer"] for each in experiment["factors"] if each["moves"]] == [1]


@pytest.mark.parametrize(("fault", "phases"), [("Drifting", {"A2", "A3"}), ("BatchResidue", {"A3"})])
def test_b_is_not_judged_unless_a_repeats(invariance, fault, phases):
    experiment = only(invariance("pack", "--json", fault=fault))
    assert {name[:2] for name in failed(experiment)} == phases
    assert [check["passed"] for check in experiment["checks"] if check["name"].startswith("B ")] == [None]
    assert (experiment["passed"], experiment["factors"]) == (False, [])


def test_a_written_adapter_fails_pack_though_no_output_moves(invariance):
    ran = invariance("pack", fault="UnusedWeightWritten")
    assert ran.status == 1
    assert "model.layers.1.lora_b" in ran.out


@pytest.mark.cpu
def test_nans_on_both_sides_pass_nothing(invariance):
    ran = invariance("pack", "chunk", "--json", fault="NotANumber")
    pack, chunk = ran.json["experiments"]
    assert failed(pack) == ["the outputs are finite"]
    assert (chunk["completed"], chunk["passed"]) == (False, False)
    assert "layers.1.values" in chunk["reason"]


def test_a_crash_is_no_pass_and_does_not_stop_the_others(invariance):
    ran = invariance("decode", "causal", "--json", fault="CrashesInSteps")
    assert (ran.status, ran.json["completed"], ran.json["passed"]) == (2, False, False)
    decode, causal = ran.json["experiments"]
    assert (decode["status"], causal["status"]) == ("incomplete", "passed")
    assert "no kernel for one row" in decode["reason"]
