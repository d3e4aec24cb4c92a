"""An engine's results on disk: a folder for each phase, and in it one for each request."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from cacheoracle.align.load import load
from cacheoracle.align.options import ReadOptions
from cacheoracle.errors import CacheOracleError
from cacheoracle.experiments.invariance.pack.batches import PHASES, Digests, Runs
from cacheoracle.files import read_json
from cacheoracle.schema import TEXT, Rule, Table
from cacheoracle.tensors.dump import Dump
from cacheoracle.tensors.names import natural_key
from cacheoracle.text import some

WEIGHTS = "weights.json"
_WHOLE_PHASE = "its request"


def read_phases(root: Path, reading: ReadOptions) -> tuple[Runs, list[str]]:
    """Return existing dumps, and the names of their requests. A phase that is itself a dump holds one request."""
    if missing := [phase for phase in PHASES if not (root / phase).is_dir()]:
        raise CacheOracleError(
            f"{root} has no folder {missing[0]}. It needs {', '.join(PHASES)}, each with a folder for every request."
        )
    names = {phase: _requests_in(root / phase) for phase in PHASES}
    for phase in PHASES:
        if odd := sorted(set(names[phase]) ^ set(names["A1"])):
            raise CacheOracleError(
                f"{root / phase} and {root / 'A1'} hold different requests (only one has {some(odd)}). "
                "Dump every request in every phase, and nothing else."
            )
    paths = {
        f"{phase}/{name}": root / phase / name if names["A1"] else root / phase
        for phase in PHASES
        for name in names["A1"] or [_WHOLE_PHASE]
    }
    return _read(root, paths, reading), names["A1"] or [_WHOLE_PHASE]


def read_folders(root: Path, folders: Iterable[str], reading: ReadOptions) -> Runs:
    return _read(root, {folder: root / folder for folder in folders}, reading)


def _requests_in(phase: Path) -> list[str]:
    entries = [entry for entry in phase.iterdir() if not entry.name.startswith(".")]
    return sorted((entry.name for entry in entries), key=natural_key) if all(map(Path.is_dir, entries)) else []


def _read(root: Path, paths: dict[str, Path], reading: ReadOptions) -> Runs:
    seen: dict[Path, Path] = {}
    for path in paths.values():
        if (twin := seen.setdefault(path.resolve(), path)) != path:
            raise CacheOracleError(f"{path} and {twin} are the same folder, so they prove nothing. Dump each run.")
    dumps = {
        folder: _with_axes(replace(load(path, reading), label=folder), reading.axes) for folder, path in paths.items()
    }
    return Runs(dumps, _read_weights(root / WEIGHTS) if (root / WEIGHTS).exists() else None)


def _with_axes(dump: Dump, axes: tuple[str, ...] | None) -> Dump:
    """Both sides lie in the same order, so the axes need only their names."""
    if axes is None:
        return dump
    by_rank = {len(axes) + 1: ("batch", *axes), len(axes): axes}
    tensors = [replace(each, axes=by_rank.get(len(each.shape))) if each.role else each for each in dump.tensors]
    return replace(dump, tensors=tensors)


def _read_weights(path: Path) -> tuple[Digests, Digests]:
    def is_digests(value: object) -> bool:
        return all(map(TEXT.accepts, value.values() if isinstance(value, dict) and value else [value]))

    table, rule = Table(read_json(path), path), Rule("one digest, or an object of names and digests", is_digests)
    before, after = (table.need(key, rule) for key in ("before", "after"))
    before, after = ({"all weights": each} if isinstance(each, str) else each for each in (before, after))
    return before, after
