"""A run's stages, one line each."""

from blake3 import blake3

from cacheoracle.report.listing import HASH_DIGITS, health_remarks
from cacheoracle.tensors.dump import Dump
from cacheoracle.text import counted, some, table


def render_stages(dump: Dump) -> str:
    rows = [("stage", "offset", "state hash", "logits hash", "next tokens", "path")]
    for stage in dump.stages:
        tensors = [tensor for tensor in dump.ordered() if tensor.stage == stage]
        state = blake3("".join(str(tensor.raw) for tensor in tensors if tensor.layer is not None).encode()).hexdigest()
        offset = next((value for name, value in dump.state[stage].items() if name.endswith(".offset")), "-")
        emitted = some(dump.tensor("next_tokens", stage).bits().ravel().tolist(), 5).replace(",", "")
        logits = str(dump.tensor("logits", stage).raw)
        rows.append((str(stage), str(offset), state[:8], logits[: HASH_DIGITS // 2], emitted, _path(dump, stage)))
    changed = [tensor for tensor in dump.ordered() if tensor.witness and tensor.witness.indices.size]
    count = counted(sum(tensor.witness.indices.size for tensor in changed if tensor.witness), "element")
    names = some(list(dict.fromkeys(tensor.name for tensor in changed)))
    changes = [f"Over all stages, snapshots changed {count} of {names}."] if changed else []
    notes = health_remarks(dump, [*changes, *dump.notes])
    return "\n\n".join(filter(None, [table(rows, right=[1]), notes]))


def _path(dump: Dump, stage: str | None) -> str:
    plan = dump.plan or {}
    if stage == "cold-prefill":
        return f"{counted(len(plan['tokens']), 'token')}, {counted(len(plan['prefill_steps']), 'forward')}"
    if stage == "verify":
        return f"{plan['accepted']} of {len(plan['drafts'])} kept, by {plan['rollback']}"
    if stage == "warm":
        return f"a turn of {len(plan['turn']):,}, {len(plan['warm_decoded']):,} decoded"
    return f"{len(plan['decoded' if stage == 'cold' else 'reopen_decoded']):,} decoded"
