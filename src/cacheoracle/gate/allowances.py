"""The two ways to let a difference pass: an entry for one element, or a tolerance. Each needs its reason."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cacheoracle import schema
from cacheoracle.align.pair import Pair
from cacheoracle.compare.stream import compare
from cacheoracle.judge.result import Outcome, Result, Verdict, combine_verdicts
from cacheoracle.schema import FLAG, Table
from cacheoracle.tensors.bits import widen
from cacheoracle.tensors.dump import Tensor
from cacheoracle.tensors.views import Mapped, Patched

_INDEX = schema.list_of(schema.integer()).called("the coordinates of one element, as in [0, 1, 0, 2]")
_SHARE = schema.Rule("a share above 0 and up to 1, such as 0.3", lambda x: type(x) in (int, float) and 0 < x <= 1)
_BITS = schema.text("the bits as the report prints them, such as 0x80000000", r"\s*0[xX][0-9a-fA-F]{1,16}\s*")


@dataclass(frozen=True)
class DeclaredTolerance:
    reason: str
    atol: float | None
    rtol: float | None
    noise: bool
    envelope: str | None  # the path of a file that `sweep` wrote
    max_hidden: float | None = None

    @classmethod
    def parse(cls, table: Table) -> "DeclaredTolerance":
        table.allow(("reason", "atol", "rtol", "noise", "envelope", "max_hidden"))
        found = cls(
            text_of(table, "reason", "the reason why the bits cannot be equal"),
            table.get("atol", schema.number()),
            table.get("rtol", schema.number()),
            table.get("noise", FLAG, False),
            text_of(table, "envelope", "the path of the file that `sweep` wrote") if "envelope" in table else None,
            table.get("max_hidden", _SHARE),
        )
        if found.max_hidden and not found.noise:
            raise table.error("has max_hidden, which limits a pass as noise. Add noise = true, or remove it.")
        if found.numeric + found.noise + bool(found.envelope) != 1:
            raise table.error("must give exactly one of: atol or rtol (or both), noise = true, envelope.")
        return found

    @property
    def numeric(self) -> bool:
        return self.atol is not None or self.rtol is not None

    @property
    def arguments(self) -> dict[str, Any]:
        """These are the arguments for `make_criteria`."""
        noise = {"tolerance": "noise", "max_hidden": self.max_hidden} if self.noise else {}
        return {"atol": self.atol, "rtol": self.rtol, **noise}

    def document(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value is not None and value is not False}


@dataclass(frozen=True)
class Accepted:
    stage: str | None
    tensor: str
    index: tuple[int, ...]
    native: int  # bit patterns at the wider dtype, as the report prints them
    oracle: int
    reason: str
    approver: str

    @classmethod
    def parse(cls, table: Table) -> "Accepted":
        table.allow(("stage", "tensor", "index", "native", "oracle", "reason", "approver"))
        entry = cls(
            text_of(table, "stage", "the name of a stage") if "stage" in table else None,
            text_of(table, "tensor", "the name of one tensor"),
            tuple(table.need("index", _INDEX)),
            int(table.need("native", _BITS), 16),
            int(table.need("oracle", _BITS), 16),
            text_of(table, "reason", "the reason why this difference is harmless"),
            text_of(table, "approver", "the name of whoever approved it"),
        )
        if entry.native == entry.oracle:
            raise table.error("gives the same bits for both sides, so it accepts nothing. Copy them from the report.")
        return entry

    def document(self) -> dict[str, Any]:
        return vars(self) | {"index": list(self.index), "native": hex(self.native), "oracle": hex(self.oracle)}

    def __str__(self) -> str:
        return " ".join(filter(None, (self.stage, self.tensor, str(list(self.index)))))


def text_of(table: Table, key: str, wanted: str) -> str:
    return str(table.need(key, schema.text(wanted))).strip()


def apply_entries(result: Result, entries: Sequence[Accepted]) -> tuple[Result, list[str]]:
    """Return the result without the accepted elements, and a sentence for each entry that does not match.

    The native gets the oracle's bits at those elements and is compared again. So an entry covers nothing but its own
    element, and works against an oracle of hashes too.
    """
    outcomes, stale = list(result.outcomes), []
    matching: dict[int, list[Accepted]] = {}
    for entry in entries:
        places = [at for at, outcome in enumerate(outcomes) if _is_about(entry, outcome.comparison.pair)]
        if len(places) > 1:
            stale.append(f"The accepted difference at {entry} names no stage, and several have that tensor. Add one.")
        elif fault := _mismatch(entry, outcomes[places[0]]) if places else "that tensor was not compared":
            stale.append(f"The accepted difference at {entry} no longer matches: {fault}. Correct or remove the entry.")
        else:
            matching.setdefault(places[0], []).append(entry)
    if not matching:
        return result, stale
    for at, own in matching.items():
        found = compare(_patched(outcomes[at].comparison.pair, own), result.criteria.tolerance)
        tolerated = result.criteria.tolerance is not None and found.within_tolerance
        outcomes[at] = Outcome(
            found, "identical" if found.equal else "within-tolerance" if tolerated else "different", found
        )
    settled = {
        (outcomes[at].comparison.pair.stage, outcomes[at].comparison.pair.name)
        for at in matching
        if outcomes[at].verdict != "different"
    }
    causes = [cause for cause in result.causes if (cause.stage, cause.tensor) not in settled]
    least: Verdict = "different" if result.tokens or result.state.differences else "within-tolerance"
    verdict = combine_verdicts([least, *(outcome.verdict for outcome in outcomes)])
    explanation = replace(result.explanation, causes=causes)
    return replace(result, verdict=verdict, outcomes=outcomes, explanation=explanation), stale


def _is_about(entry: Accepted, pair: Pair) -> bool:
    return entry.tensor == pair.name and entry.stage in (None, pair.stage)


def _local(entry: Accepted, pair: Pair) -> tuple[int, ...]:
    return tuple(at - pair.start if axis == pair.position_axis else at for axis, at in enumerate(entry.index))


def _mismatch(entry: Accepted, outcome: Outcome) -> str | None:
    pair = outcome.comparison.pair
    if outcome.verdict in ("identical", "measurement"):
        return "the engine's bits of that tensor are now the reference's"
    if pair.lengths:
        return "the two sides differ in length"
    if pair.a.source is None:
        return "the engine's dump has only the hash of that tensor"
    index = _local(entry, pair)
    if len(index) != len(pair.shape) or not all(0 <= at < size for at, size in zip(index, pair.shape, strict=True)):
        return f"no such element of {list(pair.shape)} was compared"
    if entry.oracle >> 8 * pair.dtype.size:
        return f"{entry.oracle:#x} is no pattern of {pair.dtype}"
    box = tuple(slice(at, at + 1) for at in index)
    for side, tensor, declared in (("native", pair.a, entry.native), ("oracle", pair.b, entry.oracle)):
        if tensor.source and (found := widen(tensor.source.read(box), tensor.dtype, pair.dtype).item()) != declared:
            return f"the {side} has {pair.dtype.hex(found)} there, not {pair.dtype.hex(declared)}"
    return None


def _patched(pair: Pair, entries: list[Accepted]) -> Pair:
    wide = Mapped(pair.a.data, lambda bits: widen(bits, pair.a.dtype, pair.dtype), pair.dtype)
    flat = np.array([np.ravel_multi_index(_local(entry, pair), pair.shape) if pair.shape else 0 for entry in entries])
    native: Tensor = pair.a.viewed(Patched(wide, flat, np.array([each.oracle for each in entries], pair.dtype.storage)))
    unpacked = pair.b.dtype != pair.oracle.dtype
    return Pair(native, pair.b) if unpacked else replace(pair, native=native)
