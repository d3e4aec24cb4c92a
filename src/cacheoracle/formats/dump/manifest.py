"""The manifest of our own dumps: a Dump as JSON, and back."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from cacheoracle._version import __version__
from cacheoracle.errors import CacheOracleError
from cacheoracle.formats.limits import check_count, checked_shape
from cacheoracle.tensors.dtypes import DType, dtype_named
from cacheoracle.tensors.dump import Dump, State, Tensor, Witness
from cacheoracle.tensors.health import Health
from cacheoracle.tensors.hints import Quantization
from cacheoracle.tensors.positions import Positions

MANIFEST = "manifest.json"
FORMAT = "cacheoracle-dump"
VERSION = 1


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
    sizes = {key: value for key, value in details.items() if type(value) is int and 0 < value < 1 << 40}
    quantization = Quantization(sizes["bits"], sizes.get("group_size", 0)) if "bits" in sizes else None
    if "storage_bits" in sizes:
        quantization = Quantization(sizes["storage_bits"], sizes.get("storage_block", 0), str(details.get("storage")))
    positions = Positions.starting_at(sizes.get("first_position", 0), sizes.get("keep", 0))
    return {"quantization": quantization, "positions": positions}


class Manifest:
    """A checked manifest: the dump with hashes alone, and the files that should hold its bytes."""

    def __init__(self, document: dict[str, Any], path: Path) -> None:
        self.path = path
        if type(document.get("version")) is not int or document["version"] != VERSION:
            raise CacheOracleError(
                f"{path} is a dump of version {document.get('version')!r}, and this cacheoracle reads version "
                f"{VERSION}. Upgrade cacheoracle."
            )
        self.dump = Dump(
            label=str(path.parent),
            tensors=[],
            kind=self._field(document, "kind", str, "foreign"),
            tokens=self._list(document, "tokens", int),
            config=self._field(document, "config", dict, None),
            provenance=self._field(document, "provenance", dict, {}),
            plan=self._field(document, "plan", dict, None),
            run_id=self._field(document, "run_id", str, None),
            in_execution_order=self._field(document, "in_execution_order", bool, False),
            notes=self._list(document, "notes", str) or [],
        )
        self.other_files = {
            self._inside(name): self._hash(digest, name)
            for name, digest in self._field(document, "files", dict, {}).items()
        }
        self.stage_files: dict[str | None, str] = {}
        self.stored: set[tuple[str | None, str]] = set()
        for stage in self._list(document, "stages", dict) or []:
            self._add_stage(stage)
        check_count(len(self.dump.tensors), path)
        if len({(tensor.stage, tensor.name) for tensor in self.dump.tensors}) < len(self.dump.tensors):
            raise self._damaged("it lists a tensor twice")

    def _add_stage(self, entry: dict[str, Any]) -> None:
        stage = self._field(entry, "name", str, None)
        if stage in self.dump.state:
            raise self._damaged(f"it lists the stage {stage} twice")
        state: State = self._field(entry, "state", dict, {})
        self.dump.state[stage] = state
        if file := self._field(entry, "file", str, None):
            self.stage_files[stage] = self._inside(file)
        for item in self._list(entry, "tensors", dict) or []:
            tensor = self._tensor(item, stage)
            self.dump.tensors.append(tensor)
            if self._field(item, "stored", bool, bool(file)):
                if not file:
                    raise self._damaged(f"{tensor.label} is marked as stored, but its stage has no file")
                self.stored.add((stage, tensor.name))

    def _tensor(self, entry: dict[str, Any], stage: str | None) -> Tensor:
        name = self._field(entry, "name", str, "")
        if not name:
            raise self._damaged("a tensor has no name")
        try:
            dtype = dtype_named(self._field(entry, "dtype", str, ""))
        except CacheOracleError:
            raise self._damaged(f"{name} has the unknown dtype {entry.get('dtype')!r}") from None
        shape = checked_shape(entry.get("shape"), f"{self.path}: {name}")
        axes = self._list(entry, "axes", str)
        health = self._field(entry, "health", dict, None)
        witness = self._field(entry, "witness", dict, None)
        raw = self._hash(entry.get("raw"), name)
        return Tensor(
            name,
            dtype,
            shape,
            None,
            stage,
            axes=None if axes is None else tuple(axes),
            raw=raw,
            value=self._field(entry, "value", str, None),
            health=None if health is None else self._health(health),
            witness=None if witness is None else self._witness(witness, name, dtype, int(np.prod(shape)), raw),
            group=self._field(entry, "group", str, None),
            origin=str(self.path),
            **_decode_details(self._field(entry, "details", dict, {})),
        )

    def _health(self, entry: dict[str, Any]) -> Health:
        counts = (self._field(entry, key, int, 0) for key in ("nans", "infinities"))
        return Health(next(counts), next(counts), self._field(entry, "all_zero", bool, False))

    def _witness(self, entry: dict[str, Any], name: str, dtype: DType, size: int, raw: str) -> Witness:
        indices, before, after = (self._list(entry, key, int) or [] for key in ("indices", "before", "after"))
        raw_before = self._hash(entry.get("raw"), f"the witness of {name}")
        if (
            not len(indices) == len(before) == len(after)
            or indices != sorted(set(indices))
            or not all(0 <= index < size for index in indices)
            or not all(0 <= pattern < 2 * dtype.sign_bit for pattern in before + after)
            or bool(indices) != (raw_before != raw)
        ):
            raise self._damaged(f"the witness of {name} does not fit the tensor")
        patterns = np.array(before, dtype.storage), np.array(after, dtype.storage)
        return Witness(self._field(entry, "policy", str, "deep"), raw_before, np.array(indices, np.int64), *patterns)

    def _field(self, entry: dict[str, Any], key: str, kind: type, default: Any) -> Any:
        value = entry.get(key)
        if value is not None and type(value) is not kind:
            raise self._damaged(f"{key!r} is {value!r:.60}, not a {kind.__name__}")
        return default if value is None else value

    def _list(self, entry: dict[str, Any], key: str, kind: type) -> list[Any] | None:
        items: list[Any] | None = self._field(entry, key, list, None)
        if items and not all(type(item) is kind for item in items):
            raise self._damaged(f"{key!r} is not a list of {kind.__name__}")
        return items

    def _hash(self, value: object, owner: str) -> str:
        if not isinstance(value, str) or not re.fullmatch("[0-9a-f]{64}", value):
            raise self._damaged(f"{owner} has no valid raw hash")
        return value

    def _inside(self, name: str) -> str:
        folder = self.path.parent.resolve()
        if "\0" in name or not name.isprintable() or folder not in (folder / name).resolve().parents:
            raise self._damaged(f"the file {name!r} lies outside the dump's folder")
        return name

    def _damaged(self, fault: str) -> CacheOracleError:
        return CacheOracleError(f"{self.path} is damaged: {fault}. Dump it again.")
