"""Finds what is suspicious in a dump even where both sides agree."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from cacheoracle.tensors.config import ModelConfig
from cacheoracle.tensors.dump import Tensor
from cacheoracle.tensors.health import Health
from cacheoracle.tensors.names import TensorKey
from cacheoracle.text import some


@dataclass(frozen=True)
class Concern:
    kind: Literal["nan", "infinity", "all-zero", "duplicate"]
    side: str  # "native", "oracle" or "both"; empty for a dump on its own
    stage: str | None
    tensor: str
    count: int = 0  # of NaNs or infinities
    twin: str | None = None  # the earlier layer's tensor with the same hash
    expected: str | None = None  # why a correct reference has it too


def concerns_of(
    surveyed: Iterable[tuple[Tensor, str | None, Health | None]], side: str = "", config: ModelConfig | None = None
) -> list[Concern]:
    """Return the concerns, given each tensor with its raw hash and its health, in order of computation.

    With the config of a reference, those that the model has by design are marked as expected.
    """
    concerns = []
    seen: dict[tuple[str | None, str, str], str] = {}
    for tensor, raw, health in surveyed:
        if not tensor.size:
            continue
        place = side, tensor.stage, tensor.name
        if health and health.nans:
            concerns.append(Concern("nan", *place, health.nans))
        if health and health.infinities:
            # Logits overflow in float16. In a dtype of wider range, an overflow would have left NaNs too.
            banned = tensor.name == "logits" and tensor.dtype.exponent >= 8 and not health.nans
            reason = "models give a logit of -inf to tokens that they never emit" if config and banned else None
            concerns.append(Concern("infinity", *place, health.infinities, expected=reason))
        if health and health.all_zero:
            unused = config and config.size("index_topk", "kv_lora_rank") and tensor.key.part == "1.values"
            reason = "the indexer of sparse attention caches keys and no values" if unused else None
            concerns.append(Concern("all-zero", *place, expected=reason))
        elif raw and tensor.dtype.is_float and tensor.layer is not None:
            twin = seen.setdefault((tensor.stage, tensor.key.part, raw), tensor.name)
            if twin != tensor.name:
                shared = config and _share_a_cache(config, TensorKey.of(twin).layer or 0, tensor.layer)
                reason = "the config lets these layers share their keys and values" if shared else None
                concerns.append(Concern("duplicate", *place, twin=twin, expected=reason))
    return concerns


def _share_a_cache(config: ModelConfig, earlier: int, later: int) -> bool:
    group = config.size("cla_share_factor") if config.table.get("use_cla") else None
    if group:
        return earlier // group == later // group
    return later >= (config.layers or later + 1) - (config.size("num_kv_shared_layers") or 0)


def health_notes(concerns: list[Concern]) -> list[str]:
    """Return one sentence for each reason why a concern is expected."""
    grouped: dict[tuple[str, str], dict[str, None]] = {}
    for each in concerns:
        if each.expected:
            grouped.setdefault((each.kind, each.expected), {})[each.tensor] = None
    what = {"infinity": "The infinities in", "all-zero": "The zeros in", "duplicate": "The repeated values in"}
    return [f"{what[kind]} {some(list(names), 2)} need no fix: {reason}." for (kind, reason), names in grouped.items()]


def merged(native: list[Concern], oracle: list[Concern]) -> list[Concern]:
    """Return the concerns of two sides, with those that they share listed once.

    What only the native has is never expected.
    """
    sides: dict[Concern, list[str]] = {}
    for concern in native + oracle:
        sides.setdefault(replace(concern, side=""), []).append(concern.side)
    listed = (replace(key, side="both" if len(on) > 1 else on[0]) for key, on in sides.items())
    return [replace(each, expected=None) if each.side == "native" else each for each in listed]
