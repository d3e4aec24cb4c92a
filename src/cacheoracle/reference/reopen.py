"""The last stage saves the cache to disk, loads it in a new process, and goes on decoding there."""

import tempfile
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from cacheoracle.errors import CacheOracleError
from cacheoracle.formats.dump.files import find_manifest, read_dump, write_dump
from cacheoracle.pin.plan import Ids
from cacheoracle.pin.policies import RAW
from cacheoracle.pin.settings import Settings
from cacheoracle.reference.capture import Capture, capture
from cacheoracle.reference.child import run_child
from cacheoracle.reference.executor import Executor
from cacheoracle.reference.saving import load_cache, save_cache
from cacheoracle.reference.session import Reference
from cacheoracle.tensors.dump import Tensor
from cacheoracle.tensors.hashes import raw_hash

STAGE = "reopen"
_CACHE, _DUMP = "cache.safetensors", "dump"


def reopen(
    reference: Reference,
    cache: list[Any],
    first: int,
    tokens: Ids | int,
    layers: Collection[int],
    release: Callable[[], None],
) -> tuple[Capture, Ids]:
    """Return the stage and the tokens that were fed. `release` is called once the cache is on disk."""
    taken = Capture(reference.backend, STAGE)
    with tempfile.TemporaryDirectory(prefix="cacheoracle-") as name:
        folder, saved = Path(name), _fingerprint(cache)
        by_runtime = _save(reference, cache, folder / _CACHE, saved, taken.notes)
        expected = {"digest": reference.provenance["digest"], "cache": saved}
        del cache
        release()
        run_child(_continue, reference.settings.to_json(), folder, by_runtime, expected, first, tokens, sorted(layers))
        manifest = find_manifest(folder / _DUMP)
        assert manifest is not None
        dump = read_dump(manifest)
        taken.tensors = [_in_memory(tensor) for tensor in dump.tensors]
    taken.state = dump.state[STAGE]
    taken.notes += dump.notes
    return taken, tuple(dump.tokens or ())


def _save(reference: Reference, cache: list[Any], path: Path, saved: dict[str, Any], notes: list[str]) -> bool:
    """Save by the runtime's own functions if they lose no state, else by ours. Return whether they were used."""
    try:
        reference.runtime.save(cache, path)
        fault = _changed(saved, reference.runtime.load(path, reference.empty_like_used()))
    except Exception as error:
        fault = f"it fails with {type(error).__name__}"
    if fault:
        notes.append(f"Saving by {reference.settings.runtime} loses state ({fault}), so `reopen` used a file of ours.")
        try:
            save_cache(cache, path)
        except OSError as error:
            raise CacheOracleError(f"{path} cannot be written ({error}). Free some space, or set TMPDIR.") from None
    return not fault


def _continue(
    settings: Any, folder: str, by_runtime: bool, expected: Any, first: int, tokens: Ids | int, layers: list[int]
) -> None:
    reference = Reference(Settings.from_json(settings))
    if reference.provenance["digest"] != expected["digest"]:
        raise CacheOracleError("The model's files changed during the run. Let their writer finish, then retry.")
    path, fresh = Path(folder, _CACHE), reference.empty_like_used()
    cache = reference.runtime.load(path, fresh) if by_runtime else load_cache(path, fresh, reference.backend)
    if fault := _changed(expected["cache"], cache):
        raise CacheOracleError(f"The cache did not survive the disk ({fault}). Stop before it with --until warm.")
    fed, outputs = Executor(reference, cache).decode(tokens, first)
    taken = reference.capture_stage(cache, STAGE, outputs, layers)
    reference.write_once_more(cache, taken, outputs[-1])
    write_dump(replace(taken.dump(), tokens=list(fed)), Path(folder, _DUMP))


def _fingerprint(cache: list[Any]) -> dict[str, Any]:
    taken = capture(cache, RAW, final=True)
    return {tensor.name: raw_hash(tensor.data.chunks()) for tensor in taken.tensors} | taken.state


def _changed(saved: dict[str, Any], cache: list[Any]) -> str | None:
    found = _fingerprint(cache)
    return next((f"{name} changes" for name in saved | found if saved.get(name) != found.get(name)), None)


def _in_memory(tensor: Tensor) -> Tensor:
    source = tensor.source and Tensor.of(tensor.name, tensor.bits(), tensor.dtype, copy=False).source
    return replace(tensor, source=source, origin="")
