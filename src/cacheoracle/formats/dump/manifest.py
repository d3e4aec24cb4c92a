"""Turns a Dump into the JSON of its manifest, and back."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from cacheoracle._version import __version__
from cacheoracle.formats.limits import check_count, checked_shape
from cacheoracle.schema import ANY_TEXT, FLAG, TABLE, Rule, Table, integer, list_of, text
from cacheoracle.tensors.dtypes import DType, dtype_named, find_dtype
from cacheoracle.tensors.dump import Dump, Tensor, Witness
from cacheoracle.tensors.health import Health
from cacheoracle.tensors.hints import Hints, Quantization
from cacheoracle.tensors.positions import Positions

MANIFEST = "manifest.json"
FORMAT = "cacheoracle-dump"
VERSION = 1
_HASH = text("a raw hash of 64 hexadecimal digits", "[0-9a-f]{64}")
_DTYPE = Rule("a known dtype", lambda name: isinstance(name, str) and find_dtype(name))


def is_manifest(document: object) -> bool:
    return isinstance(document, dict) and document.get("format") == FORMAT


def encode(dump: Dump, stage_files: Mapping[str | None, str], other_files: Mapping[str, str]) -> dict[str, Any]:
    """`dump` has measured tensors. Those with a source are the stored ones. `other_files` maps paths to hashes."""
    by_stage: dict[str | None, list[Tensor]] = {}
    for tensor in dump.ordered():
        by_stage.setdefault(tensor.stage, []).append(tensor)
    stages = [
        {
            "name": stage,
            "file": stage_files.get(stage),
            "state": dump.state.get(stage, {}),
            "tensors": [encode_tensor(tensor) for tensor in tensors],
        }
        for stage, tensors in by_stage.items()
    ]
    return {
        "format": FORMAT,
        "version": VERSION,
        "writer": f"cacheoracle {__version__}",
        "kind": dump.kind,
        "run_id": dump.run_id,
        "provenance": dump.provenance,
        "tokens": dump.tokens,
        "config": dump.config,
        "plan": dump.plan,
        "notes": dump.notes,
        "in_execution_order": dump.in_execution_order,
        "files": dict(other_files),
        "stages": stages,
    }


def encode_tensor(tensor: Tensor) -> dict[str, Any]:
    entry: dict[str, Any] = {
        "name": tensor.name,
        "dtype": tensor.dtype.name,
        "shape": list(tensor.shape),
        "axes": list(tensor.axis_names),
        "stored": tensor.source is not None,
        "raw": tensor.raw,
        "value": tensor.value,
    }
    if health := tensor.health:
        entry["health"] = {"nans": health.nans, "infinities": health.infinities, "all_zero": health.all_zero}
    if tensor.group:
        entry["group"] = tensor.group
    if details := _encode_details(tensor):
        entry["details"] = details
    if witness := tensor.witness:
        entry["witness"] = {
            "policy": witness.policy,
            "raw": witness.raw,
            "indices": witness.indices.tolist(),
            "before": witness.before.tolist(),
            "after": witness.after.tolist(),
        }
    return entry


def _encode_details(tensor: Tensor) -> dict[str, Any]:
    details: dict[str, Any] = {}
    if (packing := tensor.quantization) and packing.decoded_from:
        details |= {"storage": packing.decoded_from, "storage_bits": packing.bits, "storage_block": packing.group_size}
    elif packing:
        details |= {"bits": packing.bits, "group_size": packing.group_size}
    if (positions := tensor.positions).dropped:
        details |= {"first_position": positions.of(positions.keep), "keep": positions.keep}
    return details


def _decode_details(details: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of a Tensor that a manifest's `details` give."""
    if not details:
        return {}
    sizes = {key: value for key, value in details.items() if type(value) is int and 0 < value < 1 << 40}
    quantization = Quantization(sizes["bits"], sizes.get("group_size", 0)) if "bits" in sizes else None
    if "storage_bits" in sizes:
        quantization = Quantization(sizes["storage_bits"], sizes.get("storage_block", 0), str(details.get("storage")))
    positions = Positions.starting_at(sizes.get("first_position", 0), sizes.get("keep", 0))
    return {"quantization": quantization, "positions": positions}


class Manifest:
    """A checked manifest gives the dump with hashes alone, and the files that should hold its bytes."""

    def __init__(self, document: dict[str, Any], path: Path) -> None:
        self.path, self._real_path = path, str(path.resolve())
        table = self._table = Table(document, path, "It is damaged: dump it again.")
        table.version(VERSION)
        self.dump = Dump(
            label=str(path.parent),
            tensors=[],
            kind=table.get("kind", ANY_TEXT, "foreign"),
            tokens=table.get("tokens", list_of(integer(-(1 << 63)))),
            config=table.get("config", TABLE),
            provenance=table.get("provenance", TABLE, {}),
            plan=table.get("plan", TABLE),
            run_id=table.get("run_id", ANY_TEXT),
            in_execution_order=table.get("in_execution_order", FLAG, False),
            notes=table.get("notes", list_of(ANY_TEXT), []),
        )
        files = table.table("files")
        self.other_files: dict[str, str] = {self._inside(name): files.need(name, _HASH) for name in files.entries}
        self.stage_files: dict[str | None, str] = {}
        self.stored: set[tuple[str | None, str]] = set()
        for stage in table.tables("stages"):
            self._add_stage(stage)
        check_count(len(self.dump.tensors), path)
        if len({(tensor.stage, tensor.name) for tensor in self.dump.tensors}) < len(self.dump.tensors):
            raise table.error("lists a tensor twice.")

    def _add_stage(self, entry: Table) -> None:
        stage = entry.get("name", ANY_TEXT)
        if stage in self.dump.state:
            raise self._table.error(f"lists the stage {stage} twice.")
        self.dump.state[stage] = entry.get("state", TABLE, {})
        if file := entry.get("file", ANY_TEXT):
            self.stage_files[stage] = self._inside(file)
        for item in entry.tables("tensors"):
            tensor = self._tensor(item, stage)
            self.dump.tensors.append(tensor)
            if item.get("stored", FLAG, bool(file)):
                if not file:
                    raise item.error("is marked as stored, but its stage has no file.")
                self.stored.add((stage, tensor.name))

    def _tensor(self, entry: Table, stage: str | None) -> Tensor:
        name = entry.need("name", text("a name", "(?s).+"))
        entry.where = f"{self.path}: {name}"
        dtype, shape = dtype_named(entry.need("dtype", _DTYPE)), checked_shape(entry.entries.get("shape"), entry.where)
        axes, raw = entry.get("axes", list_of(ANY_TEXT)), entry.need("raw", _HASH)
        return Tensor(
            name,
            dtype,
            shape,
            None,
            stage,
            axes=None if axes is None else tuple(axes),
            raw=raw,
            value=entry.get("value", ANY_TEXT),
            health=_health(entry.table("health")) if "health" in entry else None,
            witness=_witness(entry.table("witness"), dtype, math.prod(shape), raw) if "witness" in entry else None,
            group=entry.get("group", ANY_TEXT),
            origin=str(self.path),
            hints=Hints(stored_at=(self._real_path, f"{stage}/{name}")),
            **_decode_details(entry.get("details", TABLE, {})),
        )

    def _inside(self, name: str) -> str:
        folder = self.path.parent.resolve()
        if "\0" in name or not name.isprintable() or folder not in (folder / name).resolve().parents:
            raise self._table.error(f"lists the file {name!r}, which lies outside the dump's folder.")
        return name


def _health(entry: Table) -> Health:
    return Health(
        entry.get("nans", integer(), 0), entry.get("infinities", integer(), 0), entry.get("all_zero", FLAG, False)
    )


def _witness(entry: Table, dtype: DType, size: int, raw: str) -> Witness:
    indices, raw_before = entry.get("indices", list_of(integer(0, size - 1)), []), entry.need("raw", _HASH)
    before, after = (entry.get(key, list_of(integer(0, 2 * dtype.sign_bit - 1)), []) for key in ("before", "after"))
    consistent = len(indices) == len(before) == len(after) and bool(indices) == (raw_before != raw)
    if not consistent or indices != sorted(set(indices)):
        raise entry.error("does not fit the tensor.")
    patterns = np.array(before, dtype.storage), np.array(after, dtype.storage)
    return Witness(entry.get("policy", ANY_TEXT, "deep"), raw_before, np.array(indices, np.int64), *patterns)
