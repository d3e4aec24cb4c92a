"""The canonical names of stages and tensors, and their order of computation."""

import re
from functools import lru_cache
from typing import NamedTuple

STAGES = ("cold-prefill", "verify", "cold", "warm", "reopen")
GROUPS = ("trunk", "mtp", "attention", "recurrent")
KV_AXES = ("batch", "head", "position", "dim")

_LAYERED = re.compile(r"(mtp\.)?layers\.([0-9]{1,9})\.(.+)", re.DOTALL)
_NaturalKey = tuple[tuple[int, str, str], ...]


class LayerName(NamedTuple):
    mtp: bool
    layer: int
    part: str  # "keys", "values", "keys.scales", "conv", "0.keys" in a cache list ...

    @property
    def prefix(self) -> str:
        return f"{'mtp.' * self.mtp}layers.{self.layer}"

    @property
    def role(self) -> str | None:
        """ "keys" or "values" for those tensors and for their quantized parts."""
        words = [word for word in self.part.split(".") if not word.isdigit()]
        plain = len(words) == 1 or words[1:] in (["codes"], ["scales"], ["biases"])
        return words[0] if plain and words[0] in ("keys", "values") else None


@lru_cache(maxsize=1 << 16)
def split_name(name: str) -> LayerName | None:
    match = _LAYERED.fullmatch(name)
    return LayerName(bool(match[1]), int(match[2]), match[3]) if match else None


def natural_key(text: str) -> _NaturalKey:
    """Sorts `probe2` before `probe10`."""
    pieces = re.split(r"([0-9]+)", text)
    numbers = [piece.lstrip("0") for piece in pieces[1::2]] + [""]
    return tuple((0, word, f"{len(number):06}{number}") for word, number in zip(pieces[::2], numbers, strict=True))


def stage_order(stage: str | None) -> tuple[int, _NaturalKey]:
    return (STAGES.index(stage), ()) if stage in STAGES else (len(STAGES), natural_key(stage or ""))


def tensor_order(name: str) -> tuple[int, int, int, _NaturalKey]:
    """The trunk's layers, keys before values; then the other names; then the MTP head, which runs last."""
    layered = split_name(name)
    if layered is None:
        return 2 if name.startswith("mtp.") else 1, 1 << 40, 0, natural_key(name)
    return 2 * layered.mtp, layered.layer, ("keys", "values", None).index(layered.role), natural_key(layered.part)
