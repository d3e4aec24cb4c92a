"""Receipts and the notes that correct them: sealed JSON files that are written once."""

import json
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from blake3 import blake3

from cacheoracle import schema
from cacheoracle._version import __version__
from cacheoracle.errors import CacheOracleError
from cacheoracle.files import read_json, whole_file, whole_folder, write_text
from cacheoracle.formats.dump.files import file_hash
from cacheoracle.schema import FLAG, TABLE, TEXT, Table

RECEIPT, NOTE = "cacheoracle-receipt", "cacheoracle-note"
VERSION = 1
EVIDENCE = "evidence"

Record = dict[str, Any]


def new_id() -> str:
    """Return a new id. Ids sort by time."""
    now = datetime.now(UTC)
    return f"{now:%Y%m%dT%H%M%S}.{now.microsecond // 1000:03}Z-{os.urandom(3).hex()}"


def seal_of(record: Record) -> str:
    """Return the BLAKE3 of every other field, as JSON with sorted keys, no spaces and only ASCII."""
    fields = {key: value for key, value in record.items() if key != "seal"}
    return blake3(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def write_receipt(folder: Path, identity: str, fields: Record, evidence: Mapping[str, str]) -> tuple[Path, Record]:
    """The evidence goes first and the receipt last, so a receipt that exists has all of it."""
    path, store = folder / f"{identity}.json", folder / EVIDENCE / identity
    _refuse_existing(path)
    hashes = {}
    with whole_folder(store, _refuse_existing) as draft:
        for name, text in evidence.items():
            content = text.encode(errors="backslashreplace")
            (draft / name).write_bytes(content)
            hashes[f"{EVIDENCE}/{identity}/{name}"] = blake3(content).hexdigest()
    try:
        return path, _write(path, RECEIPT, fields | {"evidence": hashes})
    finally:
        if not path.exists():
            shutil.rmtree(store, ignore_errors=True)


def write_note(corrected: Path, text: str) -> tuple[Path, Record]:
    if not text.strip():
        raise CacheOracleError("The note is empty. Say what the receipt gets wrong.")
    pointer = {"file": corrected.name, "seal": read_record(corrected)["seal"]}
    path = corrected.with_name(f"{new_id()}.note.json")
    return path, _write(path, NOTE, {"corrects": pointer, "text": text})


def _write(path: Path, form: str, fields: Record) -> Record:
    head = {"format": form, "version": VERSION, "writer": f"cacheoracle {__version__}"}
    record: Record = head | {"time": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"} | fields
    record["seal"] = seal_of(record)
    _refuse_existing(path)  # the random part of a name keeps two writers apart
    write_text(path, json.dumps(record, indent=1) + "\n")
    return record


def _refuse_existing(path: Path) -> None:
    if path.exists():
        raise CacheOracleError(f"{path} exists, and a receipt is never overwritten. Run the gate again.")


def check_writable(folder: Path) -> None:
    """Fail before the gates run, not after."""
    trial = folder / f".{new_id()}"
    with whole_file(trial) as stream:
        stream.write(b"\n")
    trial.unlink()


def is_record(document: object) -> bool:
    """An edit to `format` must not hide that the file is a receipt."""
    return isinstance(document, dict) and (document.get("format") in (RECEIPT, NOTE) or "seal" in document)


def read_record(path: Path) -> Record:
    """Read a receipt or a note, and check its seal."""
    record: Record = read_json(path)
    if not is_record(record):
        raise CacheOracleError(f"{path} is neither a receipt nor a note. Give a file that `cacheoracle gate` wrote.")
    table = Table(record, path, "Run the gate again.")
    table.version(VERSION)
    if record.get("seal") != seal_of(record):
        raise CacheOracleError(
            f"{path} was edited after it was written: its seal does not match its fields. "
            "Restore it, and record a correction with `cacheoracle gate --correct`."
        )
    if table.need("format", schema.one_of(RECEIPT, NOTE)) == NOTE:
        for owner, key in ((table, "text"), (table.table("corrects"), "file"), (table.table("corrects"), "seal")):
            owner.need(key, schema.ANY_TEXT)
    else:
        for key, rule in (("passed", FLAG), ("summary", schema.list_of(TEXT, least=1)), ("evidence", TABLE)):
            table.need(key, rule)
    return record


def verify_record(path: Path) -> Record:
    """Check the seal, and all that the record points to."""
    record, folder = read_record(path), path.resolve().parent
    if record["format"] == NOTE:
        corrected = _beside(path, record["corrects"]["file"])
        if read_record(corrected)["seal"] != record["corrects"]["seal"]:
            raise CacheOracleError(f"{corrected} is not the receipt that {path} corrects. Restore that one.")
        return record
    files = {_beside(path, name): digest for name, digest in record["evidence"].items()}
    for file, digest in files.items():
        if file_hash(file) != digest:
            raise CacheOracleError(f"{file} changed after {path} recorded its hash. Restore it, or run the gate again.")
    for store in {file.parent for file in files} - {folder}:
        if added := [file for file in store.iterdir() if file not in files and not file.name.startswith(".")]:
            raise CacheOracleError(f"{added[0]} lies among the evidence, but {path} does not list it. Move it away.")
    return record


def _beside(path: Path, name: str) -> Path:
    folder = path.resolve().parent
    file = folder / name
    if "\0" in name or not file.resolve().is_relative_to(folder):
        raise CacheOracleError(f"{path} points to {name}, outside its own folder. No gate writes that: run it again.")
    if not file.is_file():
        raise CacheOracleError(f"{file} is missing, though {path} lists it. Copy a receipt together with its evidence.")
    return file


def records_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*.json") if not path.name.startswith("."))


def notes_on(path: Path, record: Record) -> dict[str, str]:
    """Return the text of each intact note beside a record that corrects it, by file name."""
    notes = {}
    for other in sorted(path.resolve().parent.glob("*.note.json")):
        with suppress(CacheOracleError):
            note = read_record(other)
            if note["format"] == NOTE and note["corrects"]["seal"] == record["seal"]:
                notes[other.name] = note["text"]
    return notes
