"""Any file or folder as a Dump."""

from dataclasses import replace
from pathlib import Path

from cacheoracle.align.options import ReadOptions
from cacheoracle.errors import CacheOracleError
from cacheoracle.formats.declaring import declare
from cacheoracle.formats.dump.files import find_manifest, read_dump
from cacheoracle.formats.folder import read_foreign
from cacheoracle.tensors.dump import Dump


def load(path: Path, options: ReadOptions | None = None) -> Dump:
    """Only headers are read here. Tensors get their canonical names, but keep the shape and order of their files."""
    options = options or ReadOptions()
    try:
        if not path.exists():
            raise CacheOracleError(f"{path} does not exist. Give a dump's folder or a tensor file.")
        own = _read_own(path)
        dump = own or read_foreign(path, options)
    except OSError as error:
        raise CacheOracleError(
            f"{error.filename or path} cannot be read: {error.strerror}. Check the path and its permissions."
        ) from None
    return declare(replace(dump, label=str(path)), options)


def _read_own(path: Path) -> Dump | None:
    if manifest := find_manifest(path):
        return read_dump(manifest, hashes_only=path.is_file())
    # One stage's file is still judged with its hashes and its witness.
    if path.suffix == ".safetensors" and (manifest := find_manifest(path.parent)):
        for stage, name in manifest.stage_files.items():
            if name == path.name:
                dump = read_dump(manifest)
                tensors = [tensor for tensor in dump.tensors if tensor.stage == stage]
                return replace(dump, tensors=tensors, state={stage: dump.state[stage]})
    return None
