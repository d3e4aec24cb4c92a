"""Finds the canonical stage and name behind an engine's own spelling."""

import re
from typing import NamedTuple

from cacheoracle.tensors.dtypes import find_dtype
from cacheoracle.tensors.names import STAGE_WORDS, TensorKey, split_stage, stage_named

ROLE_WORDS = {
    **dict.fromkeys(("k", "key", "keys", "kcache", "keycache", "cachek", "kc"), "keys"),
    **dict.fromkeys(("v", "val", "vals", "value", "values", "vcache", "valuecache", "cachev", "vc"), "values"),
}
OUTPUTS = ("logits", "hidden")
BOTH_ROLES = "kv"  # the part of a name whose array stacks keys and values
NUMBERED = "#"  # the prefix of a name such as `03.k`, whose number may count probes instead of layers

_LEADING_STAGE = re.compile(rf"({STAGE_WORDS})([-_./])(.+)", re.IGNORECASE | re.DOTALL)
_CAMEL = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_TOKEN = re.compile(r"(?<![a-z])(?:bf|fp|f)(?:16|32|64)(?![0-9a-z])|[^\W\d_]+|[0-9]+")
_TUPLES = re.compile(r"(past[_ ]?key[_ ]?values?|presents?)[._/ ]([0-9]+)[._/ ]([01])$")
_PLURAL = re.compile(r"past[_ ]?key[_ ]?values?|key[_ ]values?(?=[_ ]cache)")
_LAYER_WORDS = frozenset(("l", "layer", "layers", "lyr", "il", "blk", "block", "blocks", "h"))
_BOTH_WORDS = frozenset(("kv", "kvcache", "kvs"))
_MTP_WORDS = frozenset(("mtp", "nextn"))
# Beside these, `logits` and `hidden` are still the model's outputs.
_OUTPUT_WORDS = frozenset(("model", "language", "lm", "out", "output", "outputs", "final", "last", "next", "token"))
_PARTS = {"codes": "codes", "scales": "scales", "scale": "scales", "biases": "biases"}
_FILLERS = _BOTH_WORDS | frozenset(
    [
        "cache",
        "caches",
        "cached",
        "model",
        "language",
        "transformer",
        "decoder",
        "past",
        "present",
        "presents",
        "self",
        "attn",
        "attention",
        "state",
        "states",
        "dump",
        "tensor",
        "tensors",
        "trunk",
        "native",
        "oracle",
    ]
)
# With one of these, a name is a probe, a weight or another cache, whatever else it says.
_PROBE_WORDS = frozenset(
    [
        "grad",
        "grads",
        "agrad",
        "gradient",
        "gradients",
        "fwd",
        "forward",
        "bwd",
        "backward",
        "delta",
        "weight",
        "weights",
        "w",
        "bias",
        "proj",
        "projection",
        "norm",
        "normed",
        "pre",
        "before",
        "rope",
        "rotary",
        "q",
        "query",
        "queries",
        "input",
        "inputs",
        "in",
        "output",
        "outputs",
        "cur",
        "router",
        "gate",
        "expert",
        "experts",
        "mlp",
        "ffn",
        "conv",
        "loss",
        "adam",
        "moment",
        "cross",
        "encoder",
        "indexer",
        "index",
        "draft",
        "vision",
        "lora",
        "head",
        "heads",
        "top",
    ]
)


class Name(NamedTuple):
    name: str
    stage: str | None = None
    prefix: str = ""  # the words of the spelling that say nothing known; such a reading is a guess
    stacked: bool = False  # it lacks a layer or a role, so it is a cache tensor only if its array has those axes


def says_mtp(spelling: str) -> bool:
    """Return whether a file's name says only that it holds the MTP head's cache. `no_mtp` does not."""
    words = set(_TOKEN.findall(split_stage(spelling)[1].lower())) - _FILLERS
    return bool(words) and words <= _MTP_WORDS


def recognise(spelling: str) -> Name | None:
    """Return the canonical name, or None if the spelling is not that of a cache tensor or of an output."""
    if (key := TensorKey.of(spelling)).role:
        return Name(f"{key.prefix}.{key.part}")
    stage, rest = split_stage(_CAMEL.sub(" ", spelling))
    words = _TOKEN.findall(_PLURAL.sub("past kv", _TUPLES.sub(_tuple_entry, rest.lower())))
    words = [word for word in words if not (word[-1].isdigit() and find_dtype(word))]
    mtp = "" if _MTP_WORDS.isdisjoint(words) else "mtp."
    words = [word for word in words if word not in _MTP_WORDS]
    if len(named := [word for word in words if word not in _OUTPUT_WORDS]) == 1 and named[0] in OUTPUTS:
        return Name(mtp + named[0], stage)
    if _PROBE_WORDS.isdisjoint(words) and (found := _cache_name(words)):
        return found._replace(name=mtp + found.name, stage=stage)
    return _staged_canonical(spelling)


def _tuple_entry(match: re.Match[str]) -> str:
    """Hugging Face's legacy cache is a tuple of (keys, values) for each layer."""
    return f"past.{match[2]}.{'kv'[int(match[3])]}"


def _cache_name(words: list[str]) -> Name | None:
    """Read from the end: a part, then a role and a layer in either order. What is left is the engine's prefix."""
    part = f".{_PARTS[words[-1]]}" if words and words[-1] in _PARTS else ""
    words = words[:-1] if part else list(words)
    both = not _BOTH_WORDS.isdisjoint(words)
    role, layer, bare = None, None, False
    while words and (role is None or layer is None):
        word = words[-1]
        if word in ROLE_WORDS and role is None:
            role = ROLE_WORDS[word]
        elif word.isdecimal() and layer is None and len(word) < 10:
            before = words[-2] if len(words) > 1 else None
            if before in _LAYER_WORDS:
                words.pop()
            elif before is not None and before not in _FILLERS and before not in ROLE_WORDS:
                return None  # it counts something else, as in step3.k
            layer, bare = int(word), before is None
        elif word not in _FILLERS:
            break
        words.pop()
    if role is None and (part or not both):
        return None
    if any(word in ROLE_WORDS or word in _LAYER_WORDS for word in words) and not _is_version(words):
        return None
    prefix = NUMBERED if bare else " ".join(word for word in words if word not in _FILLERS)
    name = (role or BOTH_ROLES) + part
    return Name(name if layer is None else f"layers.{layer}.{name}", None, prefix, role is None or layer is None)


def _is_version(words: list[str]) -> bool:
    """Return whether the only role or layer word of a prefix is the `v` of a name such as `deepseek_v3`."""
    suspects = [index for index, word in enumerate(words) if word in ROLE_WORDS or word in _LAYER_WORDS]
    return all(words[index] == "v" and 0 < index < len(words) - 1 and words[index + 1].isdigit() for index in suspects)


def _staged_canonical(spelling: str) -> Name | None:
    """Any other name keeps its spelling, less a leading stage as in `warm-layers.3.conv` or `warm/probe`."""
    match = _LEADING_STAGE.fullmatch(spelling)
    if match and (match[2] == "/" or TensorKey.of(match[3]).layer is not None):
        return Name(match[3], stage_named(match[1]))
    return None
