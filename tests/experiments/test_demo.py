from pathlib import Path


def test_the_demo_reaches_its_three_verdicts_and_its_dumps_give_them_again(cli):
    ran = cli("demo", "--keep", "kept", "--json")
    measurement, identical, different = (step["diff"] for step in ran.json["acts"])
    assert ran.status == 0
    assert (measurement["verdict"], measurement["first"]["index"]) == ("measurement", [0, 1, 0, 2])
    assert (identical["verdict"], different["verdict"]) == ("identical", "different")
    assert [cause["id"] for cause in different["causes"]] == ["rope-frequency"]
    sides = ("native", "deep"), ("native", "lazy"), ("broken", "lazy")
    assert [cli("diff", f"kept/{a}", f"kept/{b}").status for a, b in sides] == [3, 0, 1]
    assert cli("demo", "--keep", "kept").status == 2
    assert Path("kept/deep/manifest.json").exists()
