"""What a foreign safetensors file is: a prompt cache of mlx-lm, or named tensors."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from cacheoracle.align.options import ReadOptions
from cacheoracle.formats.safetensors import read_safetensors
from cacheoracle.tensors.dump import Dump, Tensor


def read_container(path: Path, options: ReadOptions) -> Dump:
    tensors, metadata = read_safetensors(path)
    if _is_prompt_cache(tensors, metadata):
        from cacheoracle.formats.prompt_cache import read_prompt_cache

        return read_prompt_cache(path, tensors, metadata)
    staged = [replace(tensor, stage=metadata.get("stage") or None) for tensor in tensors]
    # A probe's bytes are its input's own, so it stays marked even without its manifest.
    kind = "probe" if metadata.get("kind") == "probe" else "foreign"
    return Dump(str(path), staged, kind, run_id=metadata.get("run_id"))


def _is_prompt_cache(tensors: list[Tensor], metadata: Mapping[str, str]) -> bool:
    classes = metadata.get("2.0") or ("2.0" in metadata and metadata.get("1.0"))
    return bool(classes) and all(re.match(r"[0-9]+(\.|$)", tensor.name) for tensor in tensors)
