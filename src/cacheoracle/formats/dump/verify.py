"""Checks every byte of one of our dumps against its manifest."""

from dataclasses import replace

from cacheoracle.errors import CacheOracleError
from cacheoracle.formats.dump.files import file_hash, read_dump
from cacheoracle.formats.dump.manifest import Manifest
from cacheoracle.progress import progress
from cacheoracle.tensors.dump import Dump, Tensor, measure_all


def verify_dump(manifest: Manifest) -> Dump:
    folder = manifest.path.parent
    for name in [*manifest.stage_files.values(), *manifest.other_files]:
        if not (folder / name).is_file():
            raise CacheOracleError(f"{folder / name} is missing, though {manifest.path} lists it. Copy the whole dump.")
    dump = read_dump(manifest)
    stored = [tensor for tensor in dump.tensors if tensor.source is not None]
    if not stored:
        raise CacheOracleError(
            f"{manifest.path} has hashes alone, so there are no bytes to verify. Use `diff` with it."
        )
    with progress("Verifying", sum(tensor.size for tensor in stored)) as advance:
        for tensor, found in zip(stored, measure_all(stored, advance), strict=True):
            _verify_tensor(tensor, found)
    for name, recorded in manifest.other_files.items():
        if file_hash(folder / name) != recorded:
            raise CacheOracleError(f"{folder / name} does not match its hash in {manifest.path}. Dump it again.")
    return dump


def _verify_tensor(tensor: Tensor, found: Tensor) -> None:
    if tensor.value not in (None, found.value) or tensor.health not in (None, found.health):
        raise CacheOracleError(
            f"{tensor.origin}: the value hash or health of {tensor.label} is not the one that the manifest records. "
            "Dump it again."
        )
    if (before := tensor.before_snapshot()) is not tensor:
        replace(before, origin=f"{tensor.origin} (with its witness applied)").measured()
