from pathlib import Path
from typing import Any

import click

from cacheoracle.cli.output import json_option, show
from cacheoracle.errors import CacheOracleError
from cacheoracle.files import read_json
from cacheoracle.formats.dump.files import find_manifest
from cacheoracle.formats.dump.manifest import Manifest
from cacheoracle.formats.dump.verify import verify_dump
from cacheoracle.gate.receipts import NOTE, is_record, notes_on, records_in, verify_record
from cacheoracle.report.listing import dump_concerns, health_remarks, summary
from cacheoracle.text import counted, safe, wrapped

_VERIFIED = click.style("VERIFIED", fg="green", bold=True)


@click.command()
@click.argument("path", type=click.Path(path_type=Path, exists=True))
@json_option
def command(path: Path, as_json: bool) -> int:
    """Check the hashes of a dump, a receipt or a folder of receipts. Any mismatch is an error, with status 2.

    An intact receipt of a failed run verifies too: the report says how the run ended.
    """
    if manifest := find_manifest(path):
        document, text = _dump(path, manifest)
    elif path.suffix.lower() == ".json" and path.is_file() and is_record(read_json(path)):
        document, text = _record(path)
    elif path.is_dir() and any(is_record(read_json(file)) for file in records_in(path)):
        checked = [_record(file) for file in records_in(path)]
        document = {"kind": "receipts", "receipts": [each for each, _ in checked]}
        text = "\n".join(each for _, each in checked)
    else:
        raise CacheOracleError(
            f"{path} is neither a cacheoracle dump nor a receipt, so it records no hashes. `inspect` computes them."
        )
    show(as_json, lambda: {"verified": True} | document, lambda: text)
    return 0


def _dump(path: Path, manifest: Manifest) -> tuple[dict[str, Any], str]:
    dump = verify_dump(manifest)
    concerns = dump_concerns(dump)
    document = {
        "kind": dump.kind,
        "tensors": len(dump.tensors),
        "checked": sum(tensor.source is not None for tensor in dump.tensors),
        "health": [vars(concern) for concern in concerns],
    }
    return document, f"{_VERIFIED}  {safe(path)}: {summary(dump)}\n{health_remarks(dump, [])}".rstrip()


def _record(path: Path) -> tuple[dict[str, Any], str]:
    record = verify_record(path)
    notes = notes_on(path, record)
    document = {"path": str(path), "seal": record["seal"], "notes": notes}
    if record["format"] == NOTE:
        document |= {"kind": "note", "corrects": record["corrects"]["file"], "text": record["text"]}
        what, lines = f"a note on {record['corrects']['file']}", [record["text"]]
    else:
        document |= {"kind": "receipt", "checked": len(record["evidence"])}
        document |= {key: record.get(key) for key in ("passed", "commit", "dirty", "summary")}
        what, lines = f"a receipt and {counted(len(record['evidence']), 'file')} of evidence", record["summary"]
    lines = [*lines, *(f"Corrected by {name}: {text}" for name, text in notes.items())]
    body = "\n".join(wrapped(line, "  ", "    ") for line in lines)
    return document, f"{_VERIFIED}  {safe(path)}: {safe(what)}\n{body}"
