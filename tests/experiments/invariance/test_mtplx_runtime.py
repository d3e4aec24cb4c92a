import pytest

pytestmark = pytest.mark.mtplx


def test_qwen4_with_its_mtp_head_passes_all_that_applies(cli, tmp_path):
    from tiny_mtplx import tiny_qwen4

    model = tiny_qwen4(tmp_path / "qwen4")
    ran = cli("invariance", "--runtime", "mtplx", "--model", model, "--tokens", "3,4,5,6,7,8,9,10,11", "--json")
    others = {each["name"]: each for each in ran.json["experiments"] if each["status"] != "passed"}
    assert (ran.status, list(others), len(ran.json["experiments"])) == (0, ["pack"], 8)
    assert (others["pack"]["applicable"], others["pack"]["passed"]) == (False, False)
    assert "QSACache" in others["pack"]["reason"]


def test_pack_runs_where_mtplx_can_batch(invariance):
    (pack,) = invariance("pack", "--runtime", "mtplx", "--json").json["experiments"]
    assert (pack["passed"], pack["bitwise"]) == (True, True)
