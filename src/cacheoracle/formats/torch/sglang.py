"""Names the tensors of SGLang's two dumpers, which say in a file's name what it holds.

`dumper` writes one file for each value, as `step=0___rank=0___dump_index=7___name=q___layer_id=3.pt`.
`--debug-tensor-dump-output-folder` writes one for each forward, as `Pass00000.pt`, with a tensor for each module.
"""

import re
from dataclasses import replace
from pathlib import Path

from cacheoracle.tensors.dump import Tensor

_STEP_TAGS = "step", "curr_step", "forward_pass_id"


def named_by_file(path: Path, tensors: list[Tensor]) -> list[Tensor]:
    """Return the tensors of any other file as they are."""
    if forward := re.fullmatch("Pass([0-9]{5})", path.stem):
        return [tensor.with_hints(step=int(forward[1])) for tensor in tensors]
    tags = {key: value for key, _, value in (tag.partition("=") for tag in path.stem.split("___"))}
    if not tags.get("name") or "dump_index" not in tags:
        return tensors
    name = tags["name"].removeprefix("non_intrusive__")
    if re.fullmatch("[0-9]{1,9}", layer := tags.get("layer_id", "")) and "layers." not in name:
        name = f"layers.{int(layer)}.{name}"
    if tags.get("rank", "0") != "0":  # each rank holds its own shard
        name = f"{name}.rank{tags['rank']}"
    step = next((int(tags[tag]) for tag in _STEP_TAGS if re.fullmatch("[0-9]{1,9}", tags.get(tag, ""))), None)
    # Newer versions save {"value": ..., "meta": ...}, and older ones the value alone.
    inner = ((re.sub(r"^value($|\.)", "", each.name), each) for each in tensors)
    return [replace(each, name=f"{name}.{part}" if part else name).with_hints(step=step) for part, each in inner]
