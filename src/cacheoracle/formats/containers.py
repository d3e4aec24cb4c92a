"""What a foreign safetensors file is: a prompt cache of mlx-lm, or named tensors."""

from dataclasses import replace
from pathlib import Path

from cacheoracle.formats.options import ReadOptions
from cacheoracle.formats.prompt_cache import is_prompt_cache, read_prompt_cache
from cacheoracle.formats.safetensors import read_safetensors
from cacheoracle.tensors.dump import Dump


def read_container(path: Path, options: ReadOptions) -> Dump:
    tensors, metadata = read_safetensors(path)
    if is_prompt_cache(tensors, metadata):
        return read_prompt_cache(path, tensors, metadata)
    staged = [replace(tensor, stage=metadata.get("stage") or None) for tensor in tensors]
    # A probe's bytes are its input's own, so it stays marked even without its manifest.
    kind = "probe" if metadata.get("kind") == "probe" else "foreign"
    return Dump(str(path), staged, kind, run_id=metadata.get("run_id"))
