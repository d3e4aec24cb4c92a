"""What can be said of tensors that differ when one side holds only their hashes."""

from collections import Counter
from collections.abc import Iterator

from cacheoracle.align.pair import Pair
from cacheoracle.causes import kinds
from cacheoracle.causes.detectors.unknown import unknown_cause
from cacheoracle.causes.findings import Cause
from cacheoracle.compare.comparison import Comparison
from cacheoracle.tensors.names import TensorKey


def with_hashed(comparisons: list[Comparison], causes: list[Cause]) -> tuple[list[Cause], list[str]]:
    """Add what hashes show to the causes, and return them with notes. An `unknown` gives way to a proven cause."""
    hashed = [] if all(each.pair.has_bytes for each in comparisons) else list(_from_hashes(comparisons))
    if not hashed:
        return causes, []
    order, notes = {(each.pair.stage, each.pair.name): at for at, each in enumerate(comparisons)}, []

    def place(cause: Cause) -> int:
        return order.get((cause.stage, cause.tensor or ""), 0)

    if (last := hashed[-1]).id == kinds.UNKNOWN:
        if all(place(cause) > place(last) and cause.proof == "pattern" for cause in causes):
            return hashed, []
        notes.append(f"{last.tensor} differs too, but one side holds only its hash. {last.advice}")
        hashed = hashed if all(cause.id in kinds.HARMLESS for cause in causes) else hashed[:-1]
    return sorted(causes + hashed, key=place), notes


def _from_hashes(comparisons: list[Comparison]) -> Iterator[Cause]:
    """Yield the causes that hashes show, up to the first one that is not harmless."""
    sources = {(each.pair.stage, each.raw_b): each.pair.oracle.key for each in comparisons}
    copies = Counter((each.pair.stage, each.raw_a) for each in comparisons)
    last_equal, budget = None, 1 << 27  # elements that may be read to learn a value hash
    for found in comparisons:
        pair, native = found.pair, (found.pair.stage, found.raw_a)
        if found.equal:
            last_equal = pair.name
        elif not pair.has_bytes:
            budget -= pair.oracle.size
            cause = _misnamed(found, sources[native], copies[native]) if native in sources else None
            cause = cause or (_same_values(found) if budget >= 0 else None) or _unseen(pair, last_equal)
            yield cause
            if cause.id not in kinds.HARMLESS:
                return


def _misnamed(found: Comparison, source: TensorKey, copies: int) -> Cause | None:
    pair, key = found.pair, found.pair.oracle.key
    if source == key or None in (key.layer, source.layer) or (found.health_a and found.health_a.all_zero):
        return None
    if key.prefix == source.prefix and {key.role, source.role} == {"keys", "values"}:
        kind = kinds.KV_SWAP
    elif key.part == source.part:
        kind = kinds.DUPLICATE_LAYERS if copies > 1 else kinds.LAYER_ORDER
    else:
        return None
    summary = f"The native's {pair.name} has the hash of the oracle's {source.name}."
    advice = "Check how the engine names its buffers, and that each layer has its own."
    return Cause(kind, "pattern", {}, pair.stage, pair.name, summary, advice)


def _same_values(found: Comparison) -> Cause | None:
    pair = found.pair
    ours, theirs = (side.value or side.measured().value for side in (pair.native, pair.oracle))
    if ours is None or ours != theirs or pair.native.shape != pair.oracle.shape:
        return None
    nans = any(health and health.nans for health in (found.health_a, found.health_b))
    kind, what = (kinds.NAN_PAYLOAD, "signs of zero or NaN payloads") if nans else (kinds.SIGNED_ZERO, "signs of zero")
    summary = f"The value hashes of {pair.name} agree, so only {what} differ."
    return Cause(
        kind, "pattern", {}, pair.stage, pair.name, summary, "Dump its bytes on both sides to see the elements."
    )


def _unseen(pair: Pair, last_equal: str | None) -> Cause:
    way = "its bytes" if pair.oracle.layer is None else f"--layer {pair.oracle.layer}"
    after = f"; the last equal tensor is {last_equal}" if last_equal else ""
    summary = f"{pair.name} differs, but one side holds only its hash{after}."
    return unknown_cause(pair, summary, f"Dump that side again with {way} to see why.", last_equal)
