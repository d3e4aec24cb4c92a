"""The canonical names of stages and tensors, and their order of computation."""

import re
from functools import lru_cache
from typing import NamedTuple

STAGES = ("cold-prefill", "verify", "cold", "warm", "reopen")
STAGE_WORDS = "cold[-_. ]?prefill|(?:after|post)[-_. ]?prefill|prefill|verify|cold|warm|reopen"
GROUPS = ("trunk", "mtp", "attention", "recurrent")
ROLES = ("keys", "values")
KV_AXES = ("batch", "head", "position", "dim")

_LAYERED = re.compile(r"(mtp\.)?layers\.([0-9]{1,9})\.(.+)", re.DOTALL)
_STAGE = re.compile(rf"(?<![a-z])(?:{STAGE_WORDS})(?![a-z])", re.IGNORECASE)
_NaturalKey = tuple[tuple[int, str, str], ...]


class TensorKey(NamedTuple):
    """A key is a parsed name: that of "layers.3.keys.scales" has the layer 3 and the role "keys"."""

    name: str
    mtp: bool  # it belongs to the multi-token prediction head
    layer: int | None
    part: str  # what follows the layer: "keys", "keys.scales", "conv", "0.keys" in a cache list; else the whole name
    role: str | None = None  # "keys" or "values", for those tensors and for their quantized parts
    component: str | None = None  # "codes", "scales" or "biases" of a quantized cache

    @staticmethod
    @lru_cache(maxsize=1 << 16)
    def of(name: str) -> "TensorKey":
        match = _LAYERED.fullmatch(name)
        if match is None:
            return TensorKey(name, name.startswith("mtp."), None, name)
        role, *rest = [word for word in match[3].split(".") if not word.isdigit()] or [""]
        if role not in ROLES or rest not in ([], ["codes"], ["scales"], ["biases"]):
            return TensorKey(name, bool(match[1]), int(match[2]), match[3])
        return TensorKey(name, bool(match[1]), int(match[2]), match[3], role, rest[0] if rest else None)

    @property
    def prefix(self) -> str:
        """Return the name of its layer, such as "layers.3" or "mtp.layers.0"."""
        return f"mtp.layers.{self.layer}" if self.mtp else f"layers.{self.layer}"

    @property
    def entry(self) -> str:
        """Return the name of the cache that holds these keys or values, such as "layers.3" or "layers.3.1"."""
        return self.name.rpartition(f".{self.role}")[0]

    @property
    def is_kv(self) -> bool:
        """Return whether it holds the keys or values themselves, and not a part of their quantized form."""
        return self.role is not None and self.component is None

    @property
    def in_trunk(self) -> bool:
        return self.layer is not None and not self.mtp

    @property
    def order(self) -> tuple[int, int, int, _NaturalKey]:
        """The trunk's layers come first, keys before values. The other names follow, and then the MTP head."""
        if self.layer is None:
            return 2 if self.mtp else 1, 1 << 40, 0, natural_key(self.name)
        return 2 if self.mtp else 0, self.layer, (*ROLES, None).index(self.role), natural_key(self.part)


@lru_cache(maxsize=256)  # every layer has the same few parts
def natural_key(text: str) -> _NaturalKey:
    """Return a key that sorts `probe2` before `probe10`."""
    pieces = re.split(r"([0-9]+)", text)
    numbers = [piece.lstrip("0") for piece in pieces[1::2]] + [""]
    return tuple((0, word, f"{len(number):06}{number}") for word, number in zip(pieces[::2], numbers, strict=True))


def stage_order(stage: str | None) -> tuple[int, _NaturalKey]:
    return (STAGES.index(stage), ()) if stage in STAGES else (len(STAGES), natural_key(stage or ""))


def stage_named(text: str) -> str | None:
    if not re.fullmatch(STAGE_WORDS, text, re.IGNORECASE):
        return None
    return STAGES[0] if text.lower().endswith("prefill") else text.lower()


def split_stage(spelling: str) -> tuple[str | None, str]:
    """Return the one stage that a spelling names, and the rest of the spelling."""
    found = list(_STAGE.finditer(spelling))
    if len({stage_named(match[0]) for match in found}) != 1:
        return None, spelling
    return stage_named(found[0][0]), _STAGE.sub(" ", spelling)
