"""Measuring, on this device, what each policy and each way out of MLX does to every kind of bit pattern."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cacheoracle.align.load import load
from cacheoracle.experiments.alterations import Alterations
from cacheoracle.formats.dump.export import EXPORTS
from cacheoracle.formats.dump.files import write_dump
from cacheoracle.pin.environment import machine_facts
from cacheoracle.reference.mlx import snapshot_check as trials
from cacheoracle.reference.mlx.arrays import choose_device
from cacheoracle.reference.mlx.habits import measure_habits
from cacheoracle.tensors.bits import convert
from cacheoracle.tensors.dtypes import BFLOAT16, FLOAT16, FLOAT32, Array, DType
from cacheoracle.tensors.dump import Dump, Tensor

Route = Callable[[Array, DType], Array]


@dataclass(frozen=True)
class RouteCheck:
    name: str
    must_keep_bits: bool  # cacheoracle relies on it
    altered: dict[DType, Alterations]

    @property
    def passed(self) -> bool:
        return not (self.must_keep_bits and any(each.total for each in self.altered.values()))


@dataclass(frozen=True)
class Diagnosis:
    machine: dict[str, Any]
    patterns: dict[DType, int]
    checks: list[RouteCheck]
    habits: dict[str, bool]

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)


def diagnose(device: str | None = None) -> Diagnosis:
    machine = machine_facts(choose_device(device))
    routes: list[tuple[str, bool, Route]] = [
        ("write to a cache", True, trials.through_cache),
        ("raw snapshot", True, partial(_banked, "raw")),
        ("lazy snapshot", True, partial(_banked, "lazy")),
        ("deep snapshot", False, partial(_banked, "deep")),
        ("sharing restore", True, partial(_restored, False)),
        ("cloning restore", False, partial(_restored, True)),
        ("dump", True, partial(_exported, None)),
        *((f"--export {form}", True, partial(_exported, form)) for form in EXPORTS),
        ("mx.save_safetensors", True, trials.through_file),
        ("astype(float32) and back", False, trials.through_cast),
    ]
    inputs = {dtype: patterns_of(dtype) for dtype in (BFLOAT16, FLOAT16, FLOAT32)}
    checks = [
        RouteCheck(
            name, must, {dtype: Alterations().add(bits, route(bits, dtype), dtype) for dtype, bits in inputs.items()}
        )
        for name, must, route in routes
    ]
    return Diagnosis(machine, {dtype: bits.size for dtype, bits in inputs.items()}, checks, measure_habits())


def patterns_of(dtype: DType) -> Array:
    """Return all patterns of a 16-bit dtype, or for float32 each sign and exponent with the edge mantissas."""
    if dtype.size == 2:
        return np.arange(1 << 16, dtype="<u2").reshape(1, 2, -1, 128)
    mantissas = np.array([0, 1, 0x7FFF, 0x8000, 0x3FFFFF, 0x400000, 0x400001, 0x7FFFFF], "<u4")
    return np.asarray((np.arange(512, dtype="<u4") << 23)[:, None] | mantissas).reshape(1, 2, -1, 128)


def _banked(policy: str, bits: Array, dtype: DType) -> Array:
    return trials.try_policy(bits, dtype, True, policy, clone=False).banked


def _restored(clone: bool, bits: Array, dtype: DType) -> Array:
    return trials.try_policy(bits, dtype, True, "lazy", clone).restored


def _exported(form: str | None, bits: Array, dtype: DType) -> Array:
    """Write the bits from a live cache to a file, and read them back."""
    tensor = Tensor.of("layers.0.keys", _banked("raw", bits, dtype), dtype)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "dump")
        write_dump(Dump("patterns", [tensor]), folder, exports=[form] if form else [])
        (read,) = load(folder / (form or "")).tensors
        narrowed, lost = convert(read.bits().reshape(bits.shape), read.dtype, dtype)
    return np.asarray(np.where(lost, ~bits, narrowed))
