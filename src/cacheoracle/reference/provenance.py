"""The notes that a dump of the reference carries about its own origin."""

from collections.abc import Sequence

from cacheoracle.pin.settings import Settings
from cacheoracle.tensors.dump import Tensor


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
