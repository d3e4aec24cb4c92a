"""Holding this machine, or a committed oracle, to the pin."""

import re
from pathlib import Path
from typing import Any

from cacheoracle.errors import CacheOracleError
from cacheoracle.pin.facts import drift, facts_of
from cacheoracle.pin.settings import BUILT_IN, Settings
from cacheoracle.tensors.dump import Dump

_IN_A_PLAN = ("prompt", "prefill_step")
Drifted = list[tuple[str, Any, Any]]  # the name, what is pinned and what was found


def pinned_facts(settings: Settings) -> dict[str, Any]:
    facts = facts_of(settings)
    if drifted := drift(settings, facts):
        raise CacheOracleError(
            f"The reference has drifted from its pin: {_listed(drifted)}. "
            "Restore it, or pin what is there now with `cacheoracle init --force`."
        )
    return facts


def check_recorded(oracle: Dump, settings: Settings, plan: dict[str, Any] | None) -> None:
    """Refuse a committed oracle that was not recorded under this pin."""
    recorded = oracle.provenance
    versions = recorded.get("versions")
    found = recorded | (versions if isinstance(versions, dict) else {})
    found |= {"tokens": oracle.tokens, "plan": oracle.plan}
    found |= {key: Path(str(found[key])).name for key in ("model", "adapter") if key in found}
    always = {key: value for key, value in settings.recorded.items() if not (plan and key in _IN_A_PLAN)}
    always |= {"runtime": settings.runtime, "adapter": settings.adapter and Path(settings.adapter).name}
    where_given = {
        "model": None if "digest" in settings.pinned else Path(settings.model or BUILT_IN).name,
        "revision": settings.revision if re.fullmatch("[0-9a-f]{40}", settings.revision or "") else None,
        "dtype": settings.dtype,
        "device": settings.device,
        "switches": settings.switches if settings.switches is None else dict(settings.switches),
        "plan": plan,
        "tokens": None if plan or settings.tokens is None else list(settings.tokens),
        **settings.pinned,
    }
    where_recorded = {"bank_policy": str(settings.bank_policy), "restore": settings.restore}
    expected = (
        always
        | {key: value for key, value in where_given.items() if value is not None}
        | {key: value for key, value in where_recorded.items() if key in found}
    )
    if drifted := [(key, value, found.get(key)) for key, value in expected.items() if found.get(key) != value]:
        raise CacheOracleError(
            f"{oracle.label} has drifted from the pin: {_listed(drifted)}. "
            "Record it again with `cacheoracle gate --record`, on a machine that has the model."
        )


def _listed(drifted: Drifted) -> str:
    return "; ".join(f"{name} is {_shown(found)}, pinned {_shown(pinned)}" for name, pinned, found in drifted)


def _shown(value: object) -> str:
    return "none" if value is None else f"{value!s:.70}"
