"""Canonical names for the tensors of one foreign dump. A name's neighbours help to tell a cache from a probe."""

import re
from collections import Counter
from dataclasses import replace
from typing import NamedTuple
from urllib.parse import unquote

from cacheoracle.align.names import NUMBERED, Name, recognise, says_mtp, split_stage
from cacheoracle.align.options import ReadOptions
from cacheoracle.tensors.dump import Tensor
from cacheoracle.tensors.names import split_name

_ROLE = re.compile(r"(?<![a-z])(k|v|keys?|values?)(?![a-z])")


class Spelled(NamedTuple):
    tensor: Tensor  # under its name inside its file, which is empty where the file is the tensor
    stem: str  # the file's path in the dump, without extensions

    @property
    def short(self) -> str:
        return self.tensor.name or unquote(self.stem)

    @property
    def full(self) -> str:
        return f"{self.stem}/{self.tensor.name}" if self.tensor.name else self.short


def renamed(spelled: list[Spelled], options: ReadOptions) -> tuple[list[Tensor], list[str]]:
    """The tensors, and a note on how their names were read."""
    declared = [_by_pattern(each, options) for each in spelled]
    guessed = _without_doubts(
        spelled, [name or _recognised(each) for each, name in zip(spelled, declared, strict=True)]
    )
    tensors = [_named(each, name or guess) for each, name, guess in zip(spelled, declared, guessed, strict=True)]
    # Files such as step1.npz and step2.npz may use the same names inside.
    counts = Counter((tensor.stage, tensor.name) for tensor in tensors)
    tensors = [
        replace(tensor, name=each.full) if counts[tensor.stage, tensor.name] > 1 and not tensor.role else tensor
        for each, tensor in zip(spelled, tensors, strict=True)
    ]
    changed = [tensor for tensor in tensors if tensor.hints.spelling]
    if not changed:
        return tensors, []
    rest = f", and {len(changed) - 1:,} more likewise" if changed[1:] else ""
    return tensors, [f"{changed[0].origin} was read as {changed[0].label}{rest}."]


def _by_pattern(spelled: Spelled, options: ReadOptions) -> Name | None:
    if not options.pattern:
        return None
    spellings = spelled.short, spelled.full, spelled.short.rpartition("/")[2], spelled.tensor.origin.rpartition("/")[2]
    return next(filter(None, (pattern.read(text) for pattern in options.pattern for text in spellings)), None)


def _recognised(spelled: Spelled) -> Name | None:
    inner = recognise(spelled.short)
    if spelled.tensor.name and (inner.stacked if inner else not split_name(spelled.short)):
        # The file's name may hold the rest, as where layer3.npz holds k and v.
        outer = recognise(spelled.full)
        if outer and not outer.prefix and outer.name != spelled.short:
            return outer
    return inner


def _without_doubts(spelled: list[Spelled], names: list[Name | None]) -> list[Name | None]:
    """Drops the readings that the dump as a whole speaks against."""
    spellings = {each.short.lower() for each in spelled}
    numbered_probes = any(name is None and each.short[:1].isdigit() for each, name in zip(spelled, names, strict=True))
    prefixes = {name.prefix for name in names if name and name.prefix}
    certain = {name.name for name in names if name and not name.prefix}

    def doubtful(spelling: str, name: Name) -> bool:
        queries = {_ROLE.sub(word, spelling.lower()) for word in ("q", "query", "queries")} - {spelling.lower()}
        if not spelling.endswith(name.name) and not queries.isdisjoint(spellings):
            return True  # beside its query, a key is a projection
        if name.prefix == NUMBERED and numbered_probes:
            return True
        return bool(name.prefix) and (len(prefixes) > 1 or name.name in certain)

    return [None if name and doubtful(each.short, name) else name for each, name in zip(spelled, names, strict=True)]


def _named(spelled: Spelled, found: Name | None) -> Tensor:
    tensor, spelling = spelled.tensor, spelled.short
    found = found or Name(spelling)
    name, stage = found.name, tensor.stage or found.stage
    if tensor.name or found.name != spelling:
        stage = stage or split_stage(spelled.stem)[0]
    if tensor.name and name.startswith("layers.") and says_mtp(spelled.stem):
        name = f"mtp.{name}"
    if found.stacked:
        return replace(tensor, name=spelling, stage=stage).with_hints(stack=name)
    hints = tensor.hints if name == spelling else replace(tensor.hints, spelling=spelling)
    return replace(tensor, name=name, stage=stage, hints=hints)
