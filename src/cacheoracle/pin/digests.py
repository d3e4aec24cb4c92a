"""Digests of a model's files. Each file is hashed once, and again only when the file system says it changed."""

import glob
import os
import re
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from blake3 import blake3

from cacheoracle.errors import CacheOracleError
from cacheoracle.files import stamp_of, write_text
from cacheoracle.pin.hub import EVERY_WEIGHT, TOKENIZER_FILES
from cacheoracle.progress import progress

PEFT_WEIGHTS = "adapter_model.safetensors"
_MODEL_FILES = ("config.json", "hf_quant_config.json", "mtplx_runtime.json", "*.py")
_TEMPLATE_FILES = ("chat_template.*", "special_tokens_map.json", "added_tokens.json")
_BLOCK_BYTES = 1 << 20  # also the size below which hashing costs less than remembering
_SETTLED_NS = 50_000_000  # a file changed this recently could change again within one tick of its time stamps


def cache_folder() -> Path:
    if own := os.environ.get("CACHEORACLE_CACHE"):
        return Path(own)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "cacheoracle")


def model_digest(folder: Path, adapter: Path | None = None, weights: Iterable[str] = EVERY_WEIGHT) -> str:
    files = _matching(folder, (*_MODEL_FILES, *weights))
    if adapter is not None:
        if not (found := _matching(adapter, ("adapter_config.json", "adapters.safetensors", PEFT_WEIGHTS))):
            raise CacheOracleError(
                f"{adapter} holds no adapter. Give the folder with adapters.safetensors or {PEFT_WEIGHTS}."
            )
        files |= {f"adapter:{name}": path for name, path in found.items()}
    return digest_of(files)


def converted_digest(path: Path) -> str:
    """Return the digest of a converted folder, or of a GGUF file with the other parts of its split."""
    if path.is_dir():
        return digest_of(_matching(path, ("*",)))
    return digest_of(_matching(path.parent, [re.sub(r"-[0-9]+-of-", "-*-of-", glob.escape(path.name))]))


def tokenizer_digest(folder: Path) -> str | None:
    files = _matching(folder, (*TOKENIZER_FILES, *_TEMPLATE_FILES))
    return digest_of(files) if files else None


def digest_of(files: dict[str, Path]) -> str:
    """Return the BLAKE3 of what `b3sum` prints for these files, in the order of their names."""
    with progress("Hashing the weights", sum(path.stat().st_size for path in files.values())) as advance:
        listing = "".join(f"{_file_hash(files[name], advance)}  {name}\n" for name in sorted(files))
    return blake3(os.fsencode(listing)).hexdigest()


def _matching(folder: Path, patterns: Iterable[str]) -> dict[str, Path]:
    paths = {path.relative_to(folder).as_posix(): path for pattern in patterns for path in folder.glob(pattern)}
    return {
        name: path
        for name, path in paths.items()
        if not name.startswith(".") and "/." not in name and not path.is_dir()
        # A dump inside the model's folder is no part of the model.
        if path.parent == folder or not (path.parent / "manifest.json").exists()
    }


def _file_hash(path: Path, advance: Callable[[int], None]) -> str:
    status, started = path.stat(), time.time_ns()
    stamp = stamp_of(path)
    memo = cache_folder() / "digests" / blake3(os.fsencode(path.resolve())).hexdigest()[:32]
    with suppress(OSError, ValueError):
        if known := re.fullmatch(f"1 {stamp} ([0-9a-f]{{64}})\n", memo.read_text()):
            advance(status.st_size)
            return known[1]
    digest = _hash_bytes(path, advance)
    if stamp_of(path) != stamp:
        raise CacheOracleError(f"{path} changed while it was being hashed. Let its writer finish, then retry.")
    if status.st_size >= _BLOCK_BYTES and started - status.st_ctime_ns > _SETTLED_NS:
        with suppress(CacheOracleError):  # a read-only home costs time, not the run
            write_text(memo, f"1 {stamp} {digest}\n")
    return digest


def _hash_bytes(path: Path, advance: Callable[[int], None]) -> str:
    state = blake3()
    with path.open("rb", buffering=0) as stream:
        while block := stream.read(_BLOCK_BYTES):
            state.update(block)
            advance(len(block))
    return state.hexdigest()
