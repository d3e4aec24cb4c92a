"""A user's pattern says how to read the names that are not recognised without it."""

import re
from typing import NamedTuple

from cacheoracle.align.spelling import ROLE_WORDS, Name
from cacheoracle.tensors.names import STAGE_WORDS, stage_named

_FIELDS = {
    "layer": "[0-9]{1,9}",
    "role": "|".join(sorted(ROLE_WORDS, key=len, reverse=True)),
    "stage": f"{STAGE_WORDS}|[^/]+?",
    "part": "[^/]+?",
}
_FIELD = re.compile(r"\{([^{}]*)\}")
_MOST_WILDCARDS = 6  # matching takes time that grows with this power of a name's length


class Pattern(NamedTuple):
    text: str
    expression: re.Pattern[str]
    target: str  # the canonical name, with fields

    def read(self, spelling: str) -> Name | None:
        match = self.expression.fullmatch(spelling)
        if match is None:
            return None
        found = match.groupdict()
        if "layer" in found:
            found["layer"] = str(int(found["layer"]))
        if "role" in found:
            found["role"] = ROLE_WORDS[found["role"].lower()]
        stage = found.get("stage")
        return Name(_FIELD.sub(lambda field: found[field[1]], self.target), stage and (stage_named(stage) or stage))


def parse_pattern(text: str) -> Pattern:
    """Parse `SPELLING` or `SPELLING=NAME`. The spelling has fields such as `{layer}`, and `*` for any text."""
    spelling, target = text.rsplit("=", 1) if "=" in text else (text, "")
    pieces = _FIELD.split(spelling)
    fields = pieces[1::2]
    if not set(fields) <= set(_FIELDS) or len(set(fields)) < len(fields):
        raise ValueError("A pattern's fields are {layer}, {role}, {stage} and {part}, each at most once.")
    if spelling.count("*") > _MOST_WILDCARDS:
        raise ValueError(f"A pattern has at most {_MOST_WILDCARDS} wildcards.")
    target = target or ("layers.{layer}.{part}" if "part" in fields else "layers.{layer}.{role}")
    if not set(_FIELD.findall(target)) <= set(fields):
        raise ValueError(
            "It does not say which tensor a name is. Use {layer} and {role}, as in 'kv{layer}_{role}', or add the "
            "canonical name, as in 'a{layer}=layers.{layer}.keys' or 'out=logits'."
        )
    # A wildcard is lazy, so that it leaves `{layer}` all of its digits.
    parts = (
        f"(?P<{piece}>{_FIELDS[piece]})" if index % 2 else ".*?".join(map(re.escape, piece.split("*")))
        for index, piece in enumerate(pieces)
    )
    return Pattern(text, re.compile("".join(parts), re.IGNORECASE | re.ASCII), target)
