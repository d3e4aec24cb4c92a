"""A parity gate with `check = true`: its last judgement and the mistakes' effects, kept beside the cached oracle."""

import json
import shutil
import time
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from blake3 import blake3

from cacheoracle.check.inputs import EngineOutput, open_native
from cacheoracle.errors import CacheOracleError
from cacheoracle.files import read_json, write_text
from cacheoracle.gate.attempt import Attempt
from cacheoracle.gate.code import is_current
from cacheoracle.gate.config import ParityGate
from cacheoracle.gate.receipts import Record, seal_of
from cacheoracle.gate.worker import delegate
from cacheoracle.tensors.dump import Dump, measure_all
from cacheoracle.tensors.names import STAGES


def judgement_of(gate: ParityGate, attempt: Attempt, out: Path, oracle: Dump, kept: Path) -> tuple[Record, str]:
    """Return what `check` says of the dump in `out`, and whether that was "cached" or "computed"."""
    assert gate.check is not None
    engine, run_id = open_native(out, None, gate.reading), attempt.folder.parent.name
    _require_pinned_prefill(engine.dump, oracle)
    folder = kept / blake3(gate.name.encode()).hexdigest()[:16]
    place = f"{run_id}/{attempt.folder.name}"  # the only part of the dump's path that changes between runs
    key = blake3(repr([gate.check, _content(engine)]).replace(place, "").encode()).hexdigest()
    record = _current_record(folder / "record.json", oracle)
    if record is None:
        shutil.rmtree(folder, ignore_errors=True)
    elif record["key"] == key:
        return json.loads(json.dumps(record["judgement"]).replace(record["place"], place)), "cached"

    # Without a record the effects are dropped, so those of a run that never described its code are never used.
    (folder / "record.json").unlink(missing_ok=True)
    task = {"native": str(out), "tokens": oracle.tokens, "effects": str(folder / "effects"), **gate.check}
    judgement = delegate(attempt, "check", gate.settings, None, started_ns=time.time_ns(), **task)
    code = judgement.pop("code")
    if record is not None:  # the earlier effects may come from modules that this run did not import
        code |= {part: code[part] | record["code"][part] for part in ("files", "origins")}
    record = {"oracle": oracle.run_id, "code": code, "key": key, "place": place, "judgement": judgement}
    write_text(folder / "record.json", json.dumps(record | {"seal": seal_of(record)}))
    return judgement, "computed"


def _require_pinned_prefill(native: Dump, oracle: Dump) -> None:
    """On its own, `check` follows the dump's tokens and passes over later stages. A gate must do neither."""
    if native.tokens is not None and native.tokens != oracle.tokens:
        raise CacheOracleError("The engine's dump records other tokens than the pin's. Prefill those of {plan}.")
    if later := [str(stage) for stage in native.stages if stage not in (None, STAGES[0])]:
        raise CacheOracleError(
            f"The engine dumps {', '.join(later)} too, and `check = true` judges only the prefill. "
            "Dump the later stages in a second gate, without `check`."
        )


def _current_record(path: Path, oracle: Dump) -> Record | None:
    with suppress(CacheOracleError):
        record = read_json(path)
        intact = isinstance(record, dict) and record.get("seal") == seal_of(record)
        if intact and record["oracle"] == oracle.run_id and is_current(record["code"]):
            return dict(record)
    return None


def _content(engine: EngineOutput) -> list[Any]:
    """Describe all that was read from the engine but the id of its run. Each tensor's bytes are hashed anew."""
    dump = engine.dump
    described: list[Any] = [engine.generated, *_fields_of(dump, "tensors", "run_id")]
    for tensor in measure_all(dump.tensors):
        described += [*_fields_of(tensor, "source", "witness"), tensor.source is None]
        if witness := tensor.witness:
            arrays = witness.indices, witness.before, witness.after
            described += [witness.policy, witness.raw, *(array.tobytes() for array in arrays)]
    return described


def _fields_of(owner: Any, *left_out: str) -> list[Any]:
    return [getattr(owner, each.name) for each in fields(owner) if each.name not in left_out]
