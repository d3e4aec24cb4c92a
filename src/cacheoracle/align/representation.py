"""Undoes other ways to store keys and values: another order of the rotary dims, or a Hadamard rotation."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from cacheoracle.errors import CacheOracleError
from cacheoracle.tensors.bits import values
from cacheoracle.tensors.dtypes import FLOAT32, Array
from cacheoracle.tensors.dump import Tensor
from cacheoracle.tensors.hints import LARGEST_BLOCK
from cacheoracle.tensors.names import ROLES
from cacheoracle.tensors.sources import Box, Source, whole

_SAMPLE_ROWS = 16


class RopeLayout(NamedTuple):
    """In `paired`, the oracle's dims i and i + n/2 lie side by side. `split` is the reverse, and `same` neither."""

    kind: str = "same"
    start: int = 0
    stop: int | None = None

    def __str__(self) -> str:
        ends = (self.start, self.stop) if self.start else (self.stop,) if self.stop else ()
        return ":".join(map(str, (self.kind, *ends)))

    def order(self, size: int) -> Array:
        """Return where each of the oracle's dims lies in a head that is stored as `paired` or `split`."""
        order = np.arange(size)
        rotary = order[self.start : self.stop]
        rotary[:] = rotary.reshape((-1, 2) if self.kind == "paired" else (2, -1)).T.flatten()
        return order


class Representation(NamedTuple):
    layout: RopeLayout = RopeLayout()
    hadamard: int = 0  # the size of the rotated blocks of each head

    def __str__(self) -> str:
        words = {"paired": "with rotary pairs side by side", "split": "with rotary pairs split into halves"}
        parts = [words.get(self.layout.kind), self.hadamard and f"Hadamard-rotated in blocks of {self.hadamard}"]
        return " and ".join(part for part in parts if part) or "as stored"

    def flags(self, role: str) -> str:
        rotation = f"--rotation {role}=" + (f"hadamard:{self.hadamard}" if self.hadamard else "none")
        return f"--rope-layout {self.layout} {rotation}" if role == "keys" else rotation


class Alternative(NamedTuple):
    representation: Representation
    tensor: Tensor
    flag: str


@dataclass
class RepresentationChooser:
    """Undoes what the user declares. Of what a format offers, it takes what fits the first layer best."""

    layout: RopeLayout | None  # as declared for the native
    rotation: Mapping[str, int]
    notes: list[str]
    chosen: dict[object, Representation] = field(default_factory=dict)

    def undo(self, native: Tensor, oracle: Tensor) -> tuple[Tensor, Tensor]:
        if not native.key.is_kv:
            return native, oracle
        role, has_heads = str(native.role), native.axis_names[-1:] == ("dim",)
        if has_heads and (offers := offered(native)):
            return self._best(native, oracle, [self._declared(offer, role) for offer in offers]), oracle
        if (declared := self._declared(Representation(), role)) != Representation():
            if not has_heads:
                raise CacheOracleError(
                    f"{native.origin or native.label} has no known head size, which --rope-layout and --rotation "
                    "need. Pass --shape."
                )
            native = represented(native.checked(), declared)
            self.notes.append(f"The native's {role} were read {applied(native)}, as declared.")
        if oracle.axis_names[-1:] == ("dim",) and (offers := offered(oracle)):
            oracle = self._best(oracle, native, offers)
        return native, oracle

    def _declared(self, offer: Representation, role: str) -> Representation:
        layout = self.layout if role == "keys" else None
        return Representation(layout or offer.layout, self.rotation.get(role, offer.hadamard))

    def _best(self, tensor: Tensor, other: Tensor, offers: list[Representation]) -> Tensor:
        choices = tuple(dict.fromkeys(offers))
        kind = tensor.role, tensor.shape[-1], tensor.quantization, choices
        if kind not in self.chosen:
            best = self.chosen[kind] = min(choices, key=lambda each: sample_error(represented(tensor, each), other))
            stored = f"{tensor.quantization.decoded_from} {tensor.role}" if tensor.quantization else tensor.role
            reason = f", which fits layer {tensor.layer} best of {len(choices)} ways" if choices[1:] else ""
            if reason or best != Representation():
                how = applied(represented(tensor, best))
                self.notes.append(f"{tensor.hints.engine}'s {stored} were read {how}{reason}.")
        return represented(tensor, self.chosen[kind])


def sample_error(tensor: Tensor, other: Tensor) -> float:
    """Return the squared error of the first few rows, which a fault in the rotation touches least."""
    if other.source is None or not tensor.size or not other.size or len(tensor.shape) != len(other.shape):
        return 0.0
    *leading, width = map(min, tensor.shape, other.shape)
    box = whole((*(min(size, _SAMPLE_ROWS) for size in leading), width))
    x, y = (values(side.data.read(box), side.dtype).astype(np.float64) for side in (tensor, other))
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(np.square(x - y), posinf=0.0).sum())


def offered(tensor: Tensor) -> list[Representation]:
    """Return the representations that the tensor's format says its engine may have used, the usual one first."""
    hints, size = tensor.hints, tensor.shape[-1] if tensor.shape else 0
    layouts = [RopeLayout(kind) for kind in hints.rope_layouts if kind == "same" or size % 2 == 0]
    blocks = [size & -size if block == LARGEST_BLOCK else block for block in hints.hadamard_blocks]
    fitting = [block for block in dict.fromkeys(blocks) if block == 0 or (block > 1 and size % block == 0)]
    return [Representation(layout, block) for block in fitting or [0] for layout in layouts]


def represented(tensor: Tensor, representation: Representation) -> Tensor:
    """Undo that representation, in place of any that was undone before. The last axis must be `dim`."""
    stored = tensor.source.stored if isinstance(tensor.source, _Undone) else tensor.data
    subject, size, layout = tensor.origin or tensor.label, stored.shape[-1], representation.layout
    block = size & -size if representation.hadamard == LARGEST_BLOCK else representation.hadamard
    if block and (block < 2 or size % block or not stored.dtype.is_float):
        raise CacheOracleError(
            f"{subject} has heads of {size} {stored.dtype} values, which cannot be rotated in blocks of "
            f"{max(block, 2)}. Correct --rotation."
        )
    stop = layout.stop or size
    if layout.kind != "same" and (stop > size or (stop - layout.start) % 2):
        raise CacheOracleError(
            f"{subject} has heads of {size} dims, in which dims {layout.start}:{stop} make no rotary pairs. "
            "Correct --rope-layout."
        )
    undone = _Undone(stored, Representation(layout, block))
    return tensor.viewed(undone)


def applied(tensor: Tensor) -> Representation | None:
    return tensor.source.representation if isinstance(tensor.source, _Undone) else None


def alternatives(tensor: Tensor) -> list[Alternative]:
    """Return an aligned tensor in each representation that its format offers, except the one applied."""
    if (current := applied(tensor)) is None:
        return []
    others = (other for other in offered(tensor) if other != current)
    return [Alternative(other, represented(tensor, other), other.flags(str(tensor.role))) for other in others]


class _Undone(Source):
    def __init__(self, stored: Source, representation: Representation) -> None:
        super().__init__(FLOAT32 if representation.hadamard else stored.dtype, stored.shape)
        self.stored = stored
        self.representation = representation

    def read(self, box: Box) -> Array:
        layout, block, size = self.representation.layout, self.representation.hadamard, self.shape[-1]
        rows = self.stored.read((*box[:-1], slice(0, size)))
        if block:
            rows = _hadamard(values(rows, self.stored.dtype), block).view(FLOAT32.storage)
        if layout.kind != "same":
            rows = rows.take(layout.order(size), -1)
        return rows[..., box[-1]]


def _hadamard(numbers: Array, block: int) -> Array:
    """Apply the orthonormal Walsh-Hadamard transform to each block, in Sylvester's order. It is its own inverse."""
    mixed, half = numbers.astype(np.float64, order="C"), 1
    with np.errstate(invalid="ignore", over="ignore"):
        while half < block:
            halves = mixed.reshape(-1, 2, half)
            halves[:, 0], halves[:, 1] = halves[:, 0] + halves[:, 1], halves[:, 0] - halves[:, 1]
            half *= 2
        return np.asarray(mixed / np.sqrt(block), "<f4")


def parse_rope_layout(value: object) -> RopeLayout:
    match = re.fullmatch(r"(same)|(paired|split)(?:(?::([0-9]{1,6}))?:([0-9]{1,6}))?", str(value).strip().lower())
    if match is not None:
        start, stop = int(match[3] or 0), int(match[4]) if match[4] else None
        if stop is None or (start < stop and (stop - start) % 2 == 0):
            return RopeLayout(match[1] or match[2], start, stop)
    raise ValueError(
        "Use paired, split or same. Where only some dims are rotary, add an even count or a range: paired:32, "
        "paired:128:192."
    )


def parse_rotation(value: object) -> dict[str, int]:
    entries = [f"{role}={kind}" for role, kind in value.items()] if isinstance(value, Mapping) else [value]
    listed = value if isinstance(value, list | tuple) else entries
    blocks: dict[str, int] = {}
    for entry in ",".join(map(str, listed)).lower().replace(" ", "").split(","):
        match = re.fullmatch(r"(?:(keys|values)=)?(none|hadamard)(?:(?<=d):([1-9][0-9]{0,5}))?", entry)
        if match is None or (match[3] and (int(match[3]) < 2 or int(match[3]).bit_count() != 1)):
            raise ValueError(
                "Use none, hadamard, or hadamard:64 with a power of two as the block size; "
                "keys= or values= before it limits it to one role."
            )
        block = 0 if match[2] == "none" else int(match[3] or LARGEST_BLOCK)
        blocks |= dict.fromkeys([match[1]] if match[1] else ROLES, block)
    return blocks
