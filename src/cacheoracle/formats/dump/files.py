"""Reads and writes our own dumps, which have a manifest, one safetensors file per stage, and the plan."""

import json
import os
import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from cacheoracle.errors import CacheOracleError
from cacheoracle.files import read_json, whole_file, whole_folder, write_text
from cacheoracle.formats.dump.export import export_tensors
from cacheoracle.formats.dump.manifest import MANIFEST, Manifest, encode, is_manifest
from cacheoracle.formats.readers import holds_tensors, is_ignored, is_litter, stem_of
from cacheoracle.formats.safetensors import read_safetensors, write_safetensors
from cacheoracle.formats.unread import is_text
from cacheoracle.progress import progress
from cacheoracle.tensors.dtypes import UINT8
from cacheoracle.tensors.dump import Dump, Tensor, measure_all
from cacheoracle.tensors.hashes import raw_hash
from cacheoracle.tensors.hints import Hints
from cacheoracle.tensors.sources import InFile, TensorFile

PLAN = "plan.json"


def find_manifest(path: Path) -> Manifest | None:
    """Return the manifest if `path` is one of our dumps, or the manifest of one."""
    file = path / MANIFEST if path.is_dir() else path
    if file.suffix.lower() != ".json" or not file.exists():
        return None
    document = read_json(file)
    return Manifest(document, file) if is_manifest(document) else None


def read_own(path: Path, ignore: Sequence[str], is_tensor_name: Callable[[str], bool]) -> Dump | None:
    """Read one of our dumps from its folder, its manifest or a stage file. Return None for anything else."""
    if manifest := find_manifest(path):
        if path.is_dir():
            _refuse_unread(manifest, ignore, is_tensor_name)
        return read_dump(manifest, hashes_only=path.is_file(), ignore=ignore)
    # One stage's file is still judged with its hashes and its witness.
    if path.suffix == ".safetensors" and (manifest := find_manifest(path.parent)):
        for stage, name in manifest.stage_files.items():
            if name == path.name:
                dump = read_dump(manifest, ignore=ignore)
                tensors = [tensor for tensor in dump.tensors if tensor.stage == stage]
                return replace(dump, tensors=tensors, state={stage: dump.state[stage]})
    return None


def _refuse_unread(manifest: Manifest, ignore: Sequence[str], is_tensor_name: Callable[[str], bool]) -> None:
    """Only what a manifest lists is compared. An engine's files beside it must not seem to have passed."""
    folder, written = manifest.path.parent, manifest.path.stat().st_mtime_ns
    strangers = [
        name
        for name in _unlisted(manifest)
        if not is_litter(name)
        and not _is_left_out(folder, name, ignore)
        and holds_tensors(folder / name, is_tensor_name(name.rsplit(".", 1)[0] if is_text(folder / name) else name))
    ]
    # An export is never read either, so one that is newer than its manifest must still have the recorded hash.
    exports = (name for name in manifest.other_files if not is_text(folder / name) and (folder / name).is_file())
    newer = (name for name in exports if (folder / name).stat().st_mtime_ns >= written and not is_ignored(ignore, name))
    strangers += [name for name in newer if file_hash(folder / name) != manifest.other_files[name]]
    if strangers:
        raise CacheOracleError(
            f"{folder / min(strangers)} is not what {manifest.path} lists, so the folder is a patchwork of several "
            "runs, and that file would go unread. Remove the leftover dump or the file, or leave the file out with "
            "--ignore."
        )


def _is_left_out(folder: Path, name: str, ignore: Sequence[str]) -> bool:
    return is_ignored(ignore, name, stem_of(name), str(folder / name), *name.split("/"))


def read_dump(manifest: Manifest, hashes_only: bool = False, ignore: Sequence[str] = ()) -> Dump:
    """A manifest with none of its stage files is read as hashes alone. One with only some of them is refused."""
    folder, dump = manifest.path.parent, manifest.dump
    if hashes_only or not any((folder / name).exists() for name in manifest.stage_files.values()):
        return dump
    strangers = [name for name in _unlisted(manifest) if name.endswith(".safetensors") and "/" not in name]
    if strangers := [name for name in strangers if not _is_left_out(folder, name, ignore)]:
        raise CacheOracleError(
            f"{folder / strangers[0]} is not in {manifest.path}, so the folder is a patchwork of several runs. "
            "Move that file away, or dump again."
        )
    payload = {
        (stage, tensor.name): tensor
        for stage, name in manifest.stage_files.items()
        for tensor in _read_stage(manifest, stage, folder / name)
    }
    return replace(dump, tensors=[_attach(tensor, payload.get((tensor.stage, tensor.name))) for tensor in dump.tensors])


def _read_stage(manifest: Manifest, stage: str | None, path: Path) -> list[Tensor]:
    if not path.is_file():
        raise CacheOracleError(
            f"{path} is missing, though {manifest.path} lists it. Copy the whole dump, or its manifest alone."
        )
    tensors, metadata = read_safetensors(path)
    if metadata.get("run_id", manifest.dump.run_id) != manifest.dump.run_id:
        raise CacheOracleError(
            f"{path} is from run {metadata['run_id']}, but its manifest is from run {manifest.dump.run_id}: "
            "the dump is a patchwork of several runs. Dump it again."
        )
    listed = {name for owner, name in manifest.stored if owner == stage}
    if odd := sorted(listed ^ {tensor.name for tensor in tensors}):
        raise CacheOracleError(f"{path} and its manifest disagree on whether it holds {odd[0]}. Dump it again.")
    return tensors


def _attach(listed: Tensor, stored: Tensor | None) -> Tensor:
    if stored is None:
        return listed
    if (stored.dtype, stored.shape) != (listed.dtype, listed.shape):
        raise CacheOracleError(
            f"{stored.origin} is {stored.dtype} {list(stored.shape)}, but its manifest records "
            f"{listed.dtype} {list(listed.shape)}. Dump it again."
        )
    return replace(listed, source=stored.source, origin=stored.origin.removesuffix(f":{stored.name}"))


def write_dump(dump: Dump, path: Path, *, exports: Sequence[str] = ()) -> Dump:
    """Hash every tensor, and write the bytes of those that have them. Returns the dump with its hashes."""
    with whole_folder(path, lambda target: check_replaceable(target, dump.kind)) as draft:
        measured = measure(dump)
        tensors = [replace(tensor, hints=Hints()) for tensor in measured.ordered()]
        written = replace(measured, tensors=tensors, run_id=dump.run_id or uuid.uuid4().hex)
        stored = [tensor for tensor in tensors if tensor.source is not None]
        stage_files: dict[str | None, str] = {}
        with progress("Writing"):
            for stage in dict.fromkeys(tensor.stage for tensor in stored):
                stage_files[stage] = name = _stage_file(stage, len(stage_files))
                metadata = {"run_id": str(written.run_id), "kind": dump.kind} | ({"stage": stage} if stage else {})
                with whole_file(draft / name) as stream:
                    write_safetensors(stream, [tensor for tensor in stored if tensor.stage == stage], metadata)
            others = [name for form in exports for name in export_tensors(stored, draft, form)]
        if dump.plan is not None:
            write_text(draft / PLAN, json.dumps(dump.plan, indent=1) + "\n")
            others.append(PLAN)
        document = encode(written, stage_files, {name: file_hash(draft / name) for name in others})
        write_text(draft / MANIFEST, _manifest_text(document))
        Manifest(document, path / MANIFEST)  # what could not be read back is not put in place
    return replace(written, label=str(path))


def measure(dump: Dump) -> Dump:
    """Return the dump with the hashes and health of every tensor. Those that have all three are not read."""
    unmeasured = [tensor for tensor in dump.tensors if not (tensor.raw and tensor.value and tensor.health)]
    with progress("Hashing", sum(tensor.size for tensor in unmeasured)) as advance:
        measured = dict(zip(unmeasured, measure_all(unmeasured, advance), strict=True))
    return replace(dump, tensors=[measured.get(tensor, tensor) for tensor in dump.tensors])


def file_hash(path: Path) -> str:
    file = TensorFile(path)
    return raw_hash(InFile(file, 0, UINT8, (file.size,)).chunks())


def check_replaceable(path: Path, kind: str) -> None:
    """Raise unless `path` is free, empty, or a dump of ours that a dump of this kind may replace."""
    if not path.exists() or (path.is_dir() and not any(_files_in(path))):
        return
    try:
        manifest = find_manifest(path) if path.is_dir() else None
    except CacheOracleError:
        manifest = None
    way_out = "Nothing was changed. Choose another folder, or move this one away."
    if manifest is None:
        raise CacheOracleError(f"{path} exists and is not a cacheoracle dump. {way_out}")
    if extra := next(_unlisted(manifest), None):
        raise CacheOracleError(f"{path} holds {extra}, which is no part of its dump and would be lost. {way_out}")
    if manifest.dump.kind == "model" and kind != "model":
        raise CacheOracleError(f"{path} holds a model's dump, which a {kind} dump never replaces. {way_out}")
    if path.resolve() in (Path.cwd(), *Path.cwd().parents):
        raise CacheOracleError(f"{path} is the working folder, which a dump cannot replace. Run from outside it.")


def _unlisted(manifest: Manifest) -> Iterator[str]:
    listed = {manifest.path.name, *manifest.stage_files.values(), *manifest.other_files}
    return (name for name in _files_in(manifest.path.parent) if name not in listed)


def _files_in(folder: Path) -> Iterator[str]:
    for parent, folders, names in os.walk(folder):
        for name in names + [name for name in folders if Path(parent, name).is_symlink()]:
            if name != ".DS_Store" and not name.startswith("._"):
                yield Path(parent, name).relative_to(folder).as_posix()


def _stage_file(stage: str | None, number: int) -> str:
    plain = stage is not None and re.fullmatch("[a-z0-9][a-z0-9-]{0,80}", stage)
    return f"{stage}.safetensors" if plain else f"tensors_{number}.safetensors"


def _manifest_text(document: dict[str, object]) -> str:
    """Write JSON with one line per field and per tensor, so that a committed manifest has readable diffs."""

    def spread(value: object, indent: str) -> str:
        inner = indent + " "
        if isinstance(value, dict) and ("stages" in value or "tensors" in value):
            fields = (f"{inner}{json.dumps(key)}: {spread(item, inner)}" for key, item in value.items())
            return "{\n" + ",\n".join(fields) + f"\n{indent}}}"
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return "[\n" + ",\n".join(inner + spread(item, inner) for item in value) + f"\n{indent}]"
        return json.dumps(value)

    return spread(document, "") + "\n"
