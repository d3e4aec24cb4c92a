import copy
import json
import shutil
from pathlib import Path

import pytest

from cacheoracle.errors import CacheOracleError
from cacheoracle.gate.receipts import new_id, seal_of, write_note, write_receipt

FIELDS = {
    "passed": False,
    "commit": "a" * 40,
    "dirty": True,
    "summary": ["FAILED: 1 of 1 gate failed"],
    "gates": [{"name": "tests", "seconds": 1.5, "first": None, "index": [0, 1]}],
}


@pytest.fixture
def receipt(tmp_path):
    return write_receipt(tmp_path / "receipts", new_id(), FIELDS, {"1-tests.output.txt": "1 failed\n"})[0]


def edits(value):
    """The value with one field changed, added or removed, in every such way."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            for edited in edits(value[key]):
                changed = copy.copy(value)
                changed[key] = edited
                yield changed
            changed = copy.copy(value)
            del changed[key]
            yield changed
        yield value | {"added": 1} if isinstance(value, dict) else [*value, 1]
    else:
        yield (not value) if isinstance(value, bool) else f"{value}x" if isinstance(value, str) else (value or 0) + 1


def test_a_receipt_verifies_from_any_folder_and_says_how_the_run_ended(cli, receipt, tmp_path, monkeypatch):
    moved = shutil.move(receipt.parent, tmp_path / "elsewhere")
    monkeypatch.chdir("/")
    assert "FAILED: 1 of 1" in cli("verify", Path(moved, receipt.name)).out
    found = cli("verify", moved, "--json").json
    assert (found["verified"], [each["passed"] for each in found["receipts"]]) == (True, [False])


def test_every_edit_of_any_field_is_detected(cli, receipt):
    edited = list(edits(json.loads(receipt.read_text())))
    assert len(edited) > 30
    for record in edited:
        receipt.write_text(json.dumps(record))
        assert cli("verify", receipt).status == 2, record


def test_a_receipt_cut_anywhere_is_refused(cli, receipt):
    whole = receipt.read_bytes().rstrip()
    for length in range(0, len(whole), 37):
        receipt.write_bytes(whole[:length])
        assert cli("verify", receipt).status == cli("verify", receipt.parent).status == 2


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.write_text("0 failed\n"), "changed after"),
        (Path.unlink, "is missing"),
        (lambda file: file.with_name("other.txt").write_text("passed"), "does not list it"),
    ],
)
def test_changed_evidence_is_detected(cli, receipt, damage, message):
    damage(next(receipt.parent.rglob("*.txt")))
    ran = cli("verify", receipt)
    assert ran.status == 2
    assert message in ran.err


def test_evidence_cannot_lie_outside_the_folder(cli, receipt, tmp_path):
    record = json.loads(receipt.read_text())
    ((name, digest),) = record["evidence"].items()
    shutil.copy(receipt.parent / name, tmp_path / "outside.txt")
    record["evidence"] = {"../outside.txt": digest}
    receipt.write_text(json.dumps(record | {"seal": seal_of(record)}))
    assert "outside its own folder" in cli("verify", receipt).err


def test_a_receipt_is_never_overwritten(cli, receipt):
    before = receipt.read_bytes()
    with pytest.raises(CacheOracleError, match="never overwritten"):
        write_receipt(receipt.parent, receipt.stem, FIELDS | {"passed": True}, {})
    assert receipt.read_bytes() == before
    assert cli("verify", receipt).status == 0


def test_a_note_is_bound_to_the_receipt_that_it_corrects(cli, receipt):
    note, _ = write_note(receipt, "The disk was full.")
    assert cli("verify", receipt, "--json").json["notes"] == {note.name: "The disk was full."}
    assert cli("verify", note, "--json").json["corrects"] == receipt.name
    other, _ = write_receipt(receipt.parent, new_id(), FIELDS, {})
    assert cli("verify", other, "--json").json["notes"] == {}
    other.replace(receipt)
    assert "is not the receipt" in cli("verify", note).err


def test_version_1_still_verifies_and_a_later_one_is_refused_by_name(cli, receipt):
    found = cli("verify", Path(__file__).with_name("samples") / "receipts-v1", "--json").json["receipts"]
    assert [(each["kind"], len(each["notes"])) for each in found] == [("receipt", 1), ("note", 0)]
    receipt.write_text(receipt.read_text().replace('"version": 1', '"version": 2'))
    assert "version 2" in cli("verify", receipt).err
