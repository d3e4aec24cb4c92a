"""One dump, as a table and as JSON. Its tensors are already measured."""

from itertools import groupby
from typing import Any

from cacheoracle.formats.dump.manifest import encode_tensor
from cacheoracle.judge.health import Concern, concerns_of, health_notes
from cacheoracle.report.document import SCHEMA
from cacheoracle.report.sentences import health_warnings
from cacheoracle.report.terminal import remarks
from cacheoracle.tensors.dump import Dump, State, Tensor
from cacheoracle.text import byte_size, counted, flattened, safe, table, wrapped

HASH_DIGITS = 16
COMPACT_ROWS = 12


def dump_concerns(dump: Dump) -> list[Concern]:
    config = dump.model_config if dump.kind == "model" else None
    return concerns_of(((tensor, tensor.raw, tensor.health) for tensor in dump.ordered()), config=config)


def health_remarks(dump: Dump, notes: list[str]) -> str:
    concerns = dump_concerns(dump)
    return remarks(health_warnings(concerns), [*health_notes(concerns), *notes])


def dump_document(dump: Dump) -> dict[str, Any]:
    def entry(tensor: Tensor) -> dict[str, Any]:
        fields = encode_tensor(tensor)
        if witness := tensor.witness:
            fields["witness"] = {"policy": witness.policy, "raw": witness.raw, "changed": witness.indices.size}
        return {"stage": tensor.stage, "tensor": fields.pop("name"), **fields}

    return {
        "schema": SCHEMA,
        "path": dump.label,
        "kind": dump.kind,
        "run_id": dump.run_id,
        "provenance": dump.provenance,
        "tokens": dump.tokens,
        "tensors": [entry(tensor) for tensor in dump.ordered()],
        "state": [{"stage": stage, "values": state} for stage, state in dump.state.items() if state],
        "health": [vars(concern) for concern in dump_concerns(dump)],
        "notes": dump.notes,
    }


def render_origin(dump: Dump) -> str:
    """Say where the dump came from."""
    facts = {"run": dump.run_id, **dump.provenance, "tokens": dump.tokens and len(dump.tokens)}
    width = max(map(len, facts))
    return "\n".join(wrapped(flattened(value), f"  {safe(key):{width}}  ") for key, value in facts.items() if value)


def summary(dump: Dump) -> str:
    stored = [tensor for tensor in dump.tensors if tensor.source is not None]
    size = byte_size(sum(tensor.nbytes for tensor in stored))
    held = size if len(stored) == len(dump.tensors) else f"{len(stored):,} stored ({size}), the rest as hashes"
    return f"{counted(len(dump.tensors), 'tensor')}, {held}"


def render_tensors(dump: Dump, compact: bool = False) -> str:
    """Draw one table per stage. A compact one shows both ends, and the rows that were asked for or stand out."""
    blocks = []
    for stage, group in groupby(dump.ordered(), lambda tensor: tensor.stage):
        tensors = list(group)
        shown = _worth_showing(tensors) if compact else tensors
        rows = [("tensor", "dtype", "shape", "raw hash", "value hash", ""), *map(_row, shown)]
        lines = [safe(stage or ""), table(rows)]
        if len(shown) < len(tensors):
            lines.append(f"  and {len(tensors) - len(shown):,} more; --json lists them all")
        lines.append(_state_line(dump.state.get(stage, {})))
        blocks.append("\n".join(filter(None, lines)))
    blocks.append(health_remarks(dump, dump.notes))
    return "\n\n".join(filter(None, blocks))


def _worth_showing(tensors: list[Tensor]) -> list[Tensor]:
    if len(tensors) <= COMPACT_ROWS:
        return tensors
    stored = [tensor for tensor in tensors if tensor.source is not None and tensor.layer is not None]
    changed = [tensor for tensor in tensors if tensor.before_snapshot() is not tensor]
    asked_for = stored if len(stored) < sum(tensor.layer is not None for tensor in tensors) else []
    chosen = {*asked_for[:COMPACT_ROWS], *changed[:COMPACT_ROWS], *tensors[:2], *tensors[-4:]}
    return [tensor for tensor in tensors if tensor in chosen]


def _row(tensor: Tensor) -> tuple[str, ...]:
    flags = ["hash only"] if tensor.source is None else []
    if tensor.witness and tensor.witness.indices.size:
        flags.append(f"the {tensor.witness.policy} snapshot changed {tensor.witness.indices.size:,}")
    hashes = (str(digest or "-")[:HASH_DIGITS] for digest in (tensor.raw, tensor.value))
    return tensor.name, tensor.dtype.name, str(list(tensor.shape)), *hashes, "; ".join(flags)


def _state_line(state: State) -> str:
    """List each kind of entry once, with its distinct values."""
    kinds: dict[str, dict[str, None]] = {}
    for name, value in state.items():
        kinds.setdefault(name.rpartition(".")[2], {})[str(value)] = None
    text = "; ".join(f"{kind} {' or '.join(list(found)[:4])}" for kind, found in kinds.items())
    return wrapped(text, "  state: ") if text else ""
