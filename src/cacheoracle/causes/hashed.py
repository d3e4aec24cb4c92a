"""What can be said of tensors that differ when one side holds only their hashes."""

from collections import Counter

from cacheoracle.causes.findings import HARMLESS, Cause
from cacheoracle.causes.unknown import only_hashed
from cacheoracle.compare.comparison import Comparison
from cacheoracle.tensors.names import split_name

_MOST_HASHED = 1 << 27  # elements, to learn the value hash of the side that has bytes


def from_hashes(comparisons: list[Comparison]) -> list[Cause]:
    """The causes that hashes show, up to the first difference that they cannot explain."""
    owners = {(each.pair.stage, each.raw_b): each.pair.name for each in comparisons}
    copies = Counter((each.pair.stage, each.raw_a) for each in comparisons)
    causes, last_equal, budget = [], None, _MOST_HASHED
    for found in comparisons:
        pair = found.pair
        if found.equal:
            last_equal = found
        elif not pair.has_bytes:
            budget -= pair.oracle.size
            cause = _misnamed(found, owners, copies[pair.stage, found.raw_a]) or (
                _same_values(found) if budget >= 0 else None
            )
            causes.append(cause or only_hashed(found, last_equal))
            if cause is None or cause.id not in HARMLESS:
                break
    return causes


def _misnamed(found: Comparison, owners: dict[tuple[str | None, str], str], copies: int) -> Cause | None:
    pair = found.pair
    owner = owners.get((pair.stage, found.raw_a), pair.name)
    ours, theirs = split_name(pair.name), split_name(owner)
    if owner == pair.name or not ours or not theirs or (found.health_a and found.health_a.all_zero):
        return None
    if ours.prefix == theirs.prefix and {ours.role, theirs.role} == {"keys", "values"}:
        name = "kv-swap"
    elif ours.part == theirs.part:
        name = "duplicate-layers" if copies > 1 else "layer-order"
    else:
        return None
    summary = f"The native's {pair.name} has the hash of the oracle's {owner}."
    advice = "Check how the engine names its buffers, and that each layer has its own."
    return Cause(name, "pattern", stage=pair.stage, tensor=pair.name, summary=summary, advice=advice)


def _same_values(found: Comparison) -> Cause | None:
    pair = found.pair
    ours, theirs = (side.value or side.measured().value for side in (pair.native, pair.oracle))
    if ours is None or ours != theirs or pair.native.shape != pair.oracle.shape:
        return None
    nans = any(health and health.nans for health in (found.health_a, found.health_b))
    return Cause(
        "nan-payload" if nans else "signed-zero",
        "pattern",
        stage=pair.stage,
        tensor=pair.name,
        summary=f"The value hashes of {pair.name} agree, so only signs of zero{' or NaN payloads' * nans} differ.",
        advice="Dump its bytes on both sides to see the elements.",
    )
