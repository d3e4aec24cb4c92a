"""What a run would really use, and whether that is what was pinned."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cacheoracle.errors import CacheOracleError
from cacheoracle.pin import environment
from cacheoracle.pin.digests import model_digest, tokenizer_digest
from cacheoracle.pin.hub import model_folder, read_config
from cacheoracle.pin.overlay import RUNTIMES
from cacheoracle.pin.settings import BUILT_IN, Settings

# The built-in model is made in memory. A test holds this to the hash of its config and weights.
BUILT_IN_DIGEST = "88ba9d79fa34cdbeff3d618b08766424a54e5412bc07e7d24905bcb147c57ae6"
_LABELS = {"digest": "weights and config", "source": "runtime's source"}


def facts_of(settings: Settings) -> dict[str, Any]:
    """Return everything that affects the bits and is not in the settings."""
    folder, revision = model_folder(settings)
    if folder is not None:
        read_config(folder)
    elif settings.adapter:
        raise CacheOracleError("The built-in model takes no adapter. Name the adapter's model with --model.")
    adapter = Path(settings.adapter) if settings.adapter else None
    versions = {package: environment.package_version(package) for package in packages_of(settings)}
    if settings.runtime not in RUNTIMES:
        versions["source"] = environment.source_digest(environment.runtime_source(settings.runtime, settings.folder))
    switches = dict(settings.switches or {})
    return {
        "model": settings.model or BUILT_IN,
        "revision": revision,
        "digest": model_digest(folder, adapter) if folder else BUILT_IN_DIGEST,
        "tokenizer": tokenizer_digest(folder) if folder else None,
        "runtime": settings.runtime,
        "versions": versions,
        "device": settings.device or ("cpu" if settings.uses_torch else environment.default_device()),
        "chip": environment.chip(settings.device),
        "switches": switches | environment.switches_set(settings.runtime, switches),
    }


def packages_of(settings: Settings) -> list[str]:
    """Return the packages whose versions bear on the bits. The framework comes first."""
    if settings.uses_torch:
        return ["torch", "transformers", *(["peft"] if settings.adapter else [])]
    return ["mlx", "mlx-lm", *(["mtplx"] if settings.runtime == "mtplx" else [])]


def checked_facts(settings: Settings) -> dict[str, Any]:
    facts = facts_of(settings)
    refuse_drift(settings, drift(settings, facts))
    return facts


def flat_facts(facts: Mapping[str, Any]) -> dict[str, Any]:
    return {**facts, **facts["versions"]}


def drift(settings: Settings, facts: Mapping[str, Any]) -> list[tuple[str, str | None, str | None]]:
    """List what differs from the pin: its name, the pinned value and the value found."""
    found = flat_facts(facts)
    drifted: list[tuple[str, str | None, str | None]] = [
        (_LABELS.get(fact, fact), expected, found.get(fact))
        for fact, expected in settings.pinned.items()
        if found.get(fact) != expected
    ]
    if settings.origin and settings.device == "metal" != environment.default_device():
        drifted.append(("device", "metal", environment.default_device()))
    if settings.switches is not None:
        pinned = settings.switches
        drifted += [(name, pinned.get(name), now) for name, now in facts["switches"].items() if pinned.get(name) != now]
    return drifted


def refuse_drift(settings: Settings, drifted: list[tuple[str, str | None, str | None]]) -> None:
    if not drifted:
        return
    lines = [f"  {name}: pinned {_shown(expected)}, found {_shown(found)}" for name, expected, found in drifted]
    raise CacheOracleError(
        f"This run does not match its pin, {settings.origin or 'as given'}:\n" + "\n".join(lines) + "\n"
        "Restore what drifted, or pin what is there now with `cacheoracle init --force`. "
        "For one run outside the pin, pass --no-pin."
    )


def _shown(value: str | None) -> str:
    return "none" if value is None else value or '""'
