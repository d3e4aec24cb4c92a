"""Finding the samples of two series, and refusing a series that mixes runs or counts a sample twice."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from blake3 import blake3

from cacheoracle.errors import CacheOracleError
from cacheoracle.experiments.sweep.errors import PARAMETER_TIERS, tier_of
from cacheoracle.formats.dump.files import find_manifest
from cacheoracle.tensors.dump import Dump
from cacheoracle.tensors.health import Health
from cacheoracle.tensors.names import natural_key

_NO_SAMPLES = ".csv", ".htm", ".html", ".json", ".log", ".md", ".png", ".toml", ".txt"
_VARIES = "step", "batch", "sample", "prompt", "tokens", "created", "time", "seconds", "command"  # within one run
_LAYOUT = "A series is a folder with one dump in it for each step or batch, such as step-000/ and step-001/."


@dataclass(frozen=True)
class Series:
    samples: list[tuple[str, Path, Path]]  # the name, the native's dump and the oracle's, in order
    missing: list[str]  # only in the oracle


def pair_series(native: Path, oracle: Path, ignore: Sequence[str] = ()) -> Series:
    """Samples pair by name, or where the two sides name them differently, by the numbers in their names."""
    ours, theirs = _entries(native, ignore), _entries(oracle, ignore)
    if not ours.keys() & theirs.keys():
        numbered = [{_numbers(path): path for path in side.values()} for side in (ours, theirs)]
        if [len(side) for side in numbered] == [len(ours), len(theirs)] and () not in numbered[0]:
            ours, theirs = numbered
    if stranger := next((path for key, path in ours.items() if key not in theirs), None):
        raise CacheOracleError(
            f"{stranger} has no counterpart in {oracle}. If it is left over from a longer run, remove it; "
            "else record the oracle for as long, or leave it out with --ignore."
        )
    return Series(
        [(_name(path), ours[key], path) for key, path in theirs.items() if key in ours],
        [_name(path) for key, path in theirs.items() if key not in ours],
    )


def _entries(folder: Path, ignore: Sequence[str]) -> dict[Hashable, Path]:
    if not folder.is_dir():
        raise CacheOracleError(f"{folder} {'is not a folder' if folder.exists() else 'does not exist'}. {_LAYOUT}")
    if find_manifest(folder):
        raise CacheOracleError(f"{folder} is a single dump: compare it with `cacheoracle diff`. {_LAYOUT}")
    found: dict[Hashable, Path] = {}
    for path in sorted(folder.iterdir(), key=lambda path: (natural_key(_name(path)), path.name)):
        beside = path.name.startswith((".", "__MACOSX")) or (path.suffix.lower() in _NO_SAMPLES and path.is_file())
        if beside or any(fnmatch(path.name, glob.rstrip("/")) for glob in ignore):
            continue
        if (twin := found.setdefault(natural_key(_name(path)), path)) != path:
            raise _twice(twin, path, "have the same number")
    if not found:
        raise CacheOracleError(f"{folder} holds no dumps. {_LAYOUT}")
    return found


def _name(path: Path) -> str:
    return path.name if path.is_dir() or path.suffix[1:].isdigit() else path.stem


def _numbers(path: Path) -> Hashable:
    return tuple(map(int, re.findall("[0-9]+", _name(path))))


def _twice(first: object, second: object, reason: str) -> CacheOracleError:
    return CacheOracleError(
        f"{first} and {second} {reason}, so the series would count one sample twice. "
        "Remove one, or leave it out with --ignore."
    )


class OneRun:
    """This checks that the dumps of one side are distinct samples of a single run."""

    def __init__(self) -> None:
        self._first: tuple[str, dict[str, Any]] | None = None
        self._seen: dict[tuple[str, object], str] = {}

    def admit(self, dump: Dump) -> None:
        facts = _facts(dump)
        first, expected = self._first = self._first or (dump.label, facts)
        if odd := next((key for key in expected | facts if expected.get(key) != facts.get(key)), None):
            before, now = (f"{side[odd]!s:.60}" if odd in side else "absent" for side in (expected, facts))
            raise CacheOracleError(
                f"The series mixes runs: {odd} is {before} in {first}, but {now} in {dump.label}. "
                f"Record one run into an empty folder. {_LAYOUT}"
            )
        self._once(dump, "have the same run id", dump.run_id)
        if (step := dump.provenance.get("step")) is not None:
            self._once(dump, f"are both step {step}", str(step))

    def admit_contents(self, dump: Dump, hashes: Sequence[str], healths: Sequence[Health | None]) -> None:
        """A run that has blown up or written nothing repeats itself, and that is for the comparison to report."""
        if not any(each and each.nans + each.infinities for each in healths) and not all(
            each and each.all_zero for each in healths
        ):
            self._once(dump, "hold the same bits in every probe", _digest(hashes))

    def _once(self, dump: Dump, reason: str, mark: object) -> None:
        if mark is not None and (twin := self._seen.setdefault((reason, mark), dump.label)) != dump.label:
            raise _twice(twin, dump.label, reason)


def check_same_step(native: Dump, oracle: Dump) -> None:
    ours, theirs = native.provenance.get("step"), oracle.provenance.get("step")
    if None not in (ours, theirs) and ours != theirs:
        raise CacheOracleError(
            f"{native.label} records step {ours}, but {oracle.label} records step {theirs}. "
            "Number both series alike, and name each dump after its step."
        )


def _digest(hashes: Sequence[str]) -> str:
    return blake3("".join(hashes).encode()).hexdigest()


def _facts(dump: Dump) -> dict[str, Any]:
    """Return what every sample of one run has in common. Only a parameter's shape must stay: batches may shrink."""
    facts: dict[str, Any] = {"the kind of dump": dump.kind}
    facts |= {repr(key): value for key, value in dump.provenance.items() if key not in _VARIES}
    facts |= {f"the config's {key!r}": value for key, value in (dump.config or {}).items()}
    for tensor in dump.tensors:
        shape = f" {list(tensor.shape)}" if tier_of(tensor.name) in PARAMETER_TIERS else ""
        facts[f"the probe {tensor.label}"] = f"{tensor.dtype}{shape}"
    return facts
