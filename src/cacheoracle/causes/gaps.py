"""What two dumps cannot show, and which further input would."""

from collections.abc import Iterator, Mapping

from cacheoracle.causes import kinds
from cacheoracle.causes import thresholds as th
from cacheoracle.causes.findings import Cause, DiffInputs
from cacheoracle.causes.precision import precision_of
from cacheoracle.causes.reading import first_elements
from cacheoracle.tensors.dtypes import FLOAT32
from cacheoracle.tensors.names import TensorKey
from cacheoracle.text import ranges


def unchecked_steps(inputs: DiffInputs) -> list[str]:
    """Return the steps of the model that come after every tensor that was compared."""
    keys = [found.pair.oracle.key for found in inputs.comparisons]
    names, trunk = {key.name for key in keys}, [key for key in keys if key.in_trunk]
    if "logits" in names or not (trunk or "hidden" in names):
        return []
    if "hidden" in names:
        return ["the output head"]
    last = max(key.layer or 0 for key in trunk)
    layers = max(inputs.config.layers or 0, *((x.layer or 0) + 1 for x in inputs.oracle.tensors if x.key.in_trunk))
    finished = any(key.layer == last and key.part == "output" for key in trunk)
    steps = [] if finished else [f"the attention and MLP of layer {last}"]
    if last + 1 < layers:
        steps.append(ranges("layer", (last + 1,)) if last + 2 == layers else f"layers {last + 1}-{layers - 1}")
    return [*steps, "the final norm", "the output head"]


def better_inputs(
    inputs: DiffInputs, causes: list[Cause], limits: Mapping[tuple[str | None, str], float]
) -> Iterator[str]:
    """Yield a sentence for each missing input that could change the first real cause."""
    cause = next((each for each in causes if each.id not in kinds.SLIGHT and each.tensor), None)
    if cause is None:
        if [each.id for each in causes] == [kinds.ROUNDING_NOISE] and _only_the_oracle_is_narrow(inputs):
            yield "Only the engine is in float32. Dump the oracle with --dtype float32 for a far sharper test."
        return
    key, family = TensorKey.of(cause.tensor or ""), kinds.KINDS[cause.id].family
    keys_alone = key.role == "keys" and cause.details.get("last_clean") == key.name.replace(".keys", ".values")
    coarse = any(2 in (each.pair.native.dtype.size, each.pair.oracle.dtype.size) for each in inputs.comparisons)
    if not inputs.config.table and (family == "rotation" or keys_alone):
        yield "With the model's config.json in the oracle's folder, RoPE could be checked against its real settings."
    elif not inputs.config.table and cause.id == kinds.ISOLATED_ROWS and key.layer is not None:
        yield "If the model has experts, this may be a tie in a router. Put its config.json in the oracle's folder."
    elif cause.id in (kinds.UNKNOWN, kinds.BOUNDARY) and inputs.config.routes_before(key.layer) and coarse:
        yield "In 16 bits, near ties in a router can do this to a correct engine. Run both sides in float32."
    untold = [side for side, dump in (("native", inputs.native), ("oracle", inputs.oracle)) if not dump.tokens]
    if untold and cause.id in (kinds.TOKEN_MISMATCH, kinds.STALE_ROWS):
        where = "each folder" if untold[1:] else f"the {untold[0]}'s folder"
        yield f"A tokens.json (a list of ids) in {where} would tell other tokens from stale rows."
    if family == "upstream" and not inputs.floor and (dtype := _floor_dtype(inputs, cause, limits)):
        yield (
            "This may be noise, which was only estimated. To measure it, dump the reference again with "
            f"--dtype {dtype} --dump floor, and add --floor floor."
        )


def _only_the_oracle_is_narrow(inputs: DiffInputs) -> bool:
    pair = next((each.pair for each in inputs.comparisons if each.pair.oracle.key.is_kv and each.pair.has_bytes), None)
    if pair is None or not pair.a.size or (pair.a.dtype, pair.b.dtype.size) != (FLOAT32, 2):
        return False
    return precision_of(first_elements(pair.a.data, 4096), FLOAT32) == FLOAT32


def _floor_dtype(inputs: DiffInputs, cause: Cause, limits: Mapping[tuple[str | None, str], float]) -> str | None:
    """Return the dtype of a run that could show the error to be noise. None does for a factor, a jump or codes."""
    place = cause.stage, cause.tensor or ""
    found = next((each for each in inputs.comparisons if (each.pair.stage, each.pair.name) == place), None)
    if found is None or not found.relative_error or found.pair.quantization:
        return None
    if cause.details.get("factor") is not None or "jump" in cause.details:
        return None
    native, oracle = found.pair.native.dtype, found.pair.oracle.dtype
    if found.pair.oracle.layer is None and found.pair.name not in ("logits", "hidden"):
        return None
    if oracle.size > 2 and (hidden := cause.details.get("like_noise_of")):
        return str(hidden)
    if native.size == 1 or found.relative_error > th.NEAR_THE_NOISE * limits.get(place, 0):
        return None
    return "float32" if oracle.size == 2 else native.name if native.size == 2 else None
