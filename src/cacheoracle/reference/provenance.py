"""What a dump of the reference says about its own origin."""

from collections.abc import Mapping, Sequence
from typing import Any

from cacheoracle.pin.settings import Settings
from cacheoracle.tensors.dump import Tensor


def provenance_of(settings: Settings, facts: Mapping[str, Any], dtype: str | None) -> dict[str, Any]:
    chosen = {
        "dtype": dtype,
        "policy": str(settings.policy),
        "prompt": settings.prompt,
        "chat_template": settings.chat_template,
        "template_args": dict(settings.template_args) or None,
        "prefill_step": settings.prefill_step,
        "kv_bits": settings.kv_bits,
        "kv_group_size": settings.kv_bits and settings.kv_group_size,
        "max_kv_size": settings.max_kv_size,
        "adapter": settings.adapter,
    }
    return {key: value for key, value in {**facts, **chosen}.items() if value is not None}


def notes_on(settings: Settings, tensors: Sequence[Tensor]) -> list[str]:
    notes = []
    if settings.model is None and settings.runtime == "mlx-lm":
        notes.append(
            "The reference is the built-in seeded model, which has learned nothing. "
            "Name a real one with --model, or pin it with `cacheoracle init MODEL`."
        )
    if settings.departures:
        notes.append(f"Options overrode the pin's {', '.join(settings.departures)} for this run of the reference.")
    present = {group for tensor in tensors for group in tensor.groups}
    named = {group for policies in (settings.policy, settings.bank_policy) for group, _ in policies.groups}
    notes += [
        f"This cache has no {group} group, so its policy applied to nothing." for group in sorted(named - present)
    ]
    return notes
