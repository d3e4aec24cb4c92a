"""Any file or folder as a Dump."""

from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

from cacheoracle.errors import CacheOracleError
from cacheoracle.files import read_json
from cacheoracle.formats.headerless import read_headerless
from cacheoracle.formats.naming import recognise
from cacheoracle.formats.options import ReadOptions
from cacheoracle.formats.own import find_manifest, read_dump
from cacheoracle.formats.safetensors import read_safetensors
from cacheoracle.tensors.dtypes import find_dtype
from cacheoracle.tensors.dump import Dump, Tensor


def load(path: Path, options: ReadOptions | None = None) -> Dump:
    options = options or ReadOptions()
    if not path.exists():
        raise CacheOracleError(f"{path} does not exist. Give a dump's folder or a tensor file.")
    if manifest := find_manifest(path):
        return replace(read_dump(manifest, hashes_only=path.is_file()), label=str(path))
    dump = Dump(str(path), [])
    for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
        if file.name.startswith(".") or any(fnmatch(file.name, glob) for glob in options.ignore):
            continue
        if file.name == "config.json":
            dump.config = read_json(file)
        elif file.name == "tokens.json":
            dump.tokens = read_json(file)
        elif file.suffix == ".safetensors":
            stage = recognise(file.stem)[0]
            dump.tensors += [_named(tensor, stage or options.stage) for tensor in read_safetensors(file)[0]]
        elif file.suffix == ".bin" or find_dtype(file.suffix[1:]):
            dump.tensors.append(_named(read_headerless(file, options), options.stage))
    if not dump.tensors:
        raise CacheOracleError(f"{path} holds no tensor files. Check that the engine wrote its dump there.")
    return dump


def _named(tensor: Tensor, default_stage: str | None) -> Tensor:
    stage, name = recognise(tensor.name)
    return replace(tensor, name=name, stage=stage or default_stage)
