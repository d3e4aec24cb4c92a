from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_demo_reaches_its_verdicts_and_its_dumps_give_them_again(cli):
    ran = cli("demo", "--keep", "kept", "--json")
    measurement, identical, different = (step["diff"] for step in ran.json["acts"])
    assert ran.status == 0
    assert (measurement["verdict"], measurement["first"]["index"]) == ("measurement", [0, 1, 0, 2])
    assert (identical["verdict"], different["verdict"]) == ("identical", "different")
    assert [cause["id"] for cause in different["causes"]] == ["rope-frequency"]
    swapped, scaled = ran.json["mistakes"]
    named = [[(cause["id"], cause["params"]) for cause in each["check"]["causes"]] for each in (swapped, scaled)]
    assert named == [[("weight-swap", {})], [("scale-factor", {"factor": 1.02, "layer": 0})]]
    assert (scaled["diff"]["verdict"], scaled["check"]["verdict"]) == ("within-tolerance", "different")
    assert cli("diff", "kept/scaled", "kept/oracle", "--tolerance", "noise").status == 0
    assert "weight-swap" in cli("check", "kept/swapped", "--model", "kept/model", "--tolerance", "noise").out
    sides = ("native", "deep"), ("native", "lazy"), ("broken", "lazy")
    assert [cli("diff", f"kept/{a}", f"kept/{b}").status for a, b in sides] == [3, 0, 1]
    assert cli("demo", "--keep", "kept").status == 2
    assert Path("kept/deep/manifest.json").exists()
