"""The reports of `probe` and `doctor`: what snapshots do to bits."""

from typing import TYPE_CHECKING, Any

import numpy as np

from cacheoracle.experiments.alterations import KINDS, Alterations
from cacheoracle.report.terminal import SHOWN_ELEMENTS, remarks, verdict_word
from cacheoracle.tensors.bits import describe
from cacheoracle.tensors.dump import Tensor, Witness
from cacheoracle.text import counted, safe, table, wrapped

if TYPE_CHECKING:
    from cacheoracle.experiments.doctor import Diagnosis
    from cacheoracle.experiments.probe import ProbeResult

_NOUNS = {
    "negative_zero": ("zero sign", "zero signs"),
    "nan": ("NaN", "NaNs"),
    "subnormal": ("subnormal", "subnormals"),
}
_SHOWN_TENSORS = 3


def probe_document(probed: "ProbeResult", written: str | None) -> dict[str, Any]:
    return {
        "passed": probed.intact,
        "input": probed.source,
        "dump": written,
        "provenance": probed.dump.provenance,
        "installed": probed.installed,
        "combinations": [
            {
                "dtype": each.dtype.name,
                "policy": each.policy,
                "restore": each.restore,
                "changed_by_snapshot": each.by_snapshot.to_json(),
                "changed_by_restore": each.by_restore.to_json(),
                "intact": {part: part not in each.damaged for part in ("source", "bank", "offsets")},
            }
            for each in probed.combinations.values()
        ],
        "changes": [
            {
                "stage": tensor.stage,
                "tensor": tensor.name,
                "policy": witness.policy,
                "changed": witness.indices.size,
                "elements": [
                    {"index": index, "before": tensor.dtype.hex(before), "after": tensor.dtype.hex(after)}
                    for index, before, after in _first_changes(tensor, witness)
                ],
            }
            for tensor, witness in probed.changes
        ],
        "notes": probed.dump.notes,
    }


def render_probe(probed: "ProbeResult", written: str | None) -> str:
    facts = probed.dump.provenance
    head = f"{counted(probed.installed, 'tensor')} of {probed.source} installed in mlx-lm caches on {facts['device']}"
    rows = [("dtype", "snapshot", "restore", "the snapshot changes", "the restore changes", "source, bank, offsets")]
    for each in probed.combinations.values():
        damage = "; ".join(f"{part} DAMAGED in {name}" for part, name in each.damaged.items()) or "intact"
        changes = _in_words(each.by_snapshot), _in_words(each.by_restore)
        rows.append((each.dtype.name, each.policy, each.restore, *changes, damage))
    blocks = [f"{verdict_word('passed' if probed.intact else 'failed')}  {safe(head)}", table(rows)]
    blocks += [_render_changes(tensor, witness) for tensor, witness in probed.changes[:_SHOWN_TENSORS]]
    if more := probed.changes[_SHOWN_TENSORS:]:
        blocks.append(f"--json lists the changes in {counted(len(more), 'more tensor')}.")
    if written:
        blocks.append(wrapped(f"Wrote {written} under the policy {facts['policy']}. It holds the input's own bytes."))
    return "\n\n".join(filter(None, [*blocks, remarks([], probed.dump.notes)]))


def doctor_document(diagnosis: "Diagnosis") -> dict[str, Any]:
    return {
        "passed": diagnosis.passed,
        **diagnosis.machine,
        "patterns": {dtype.name: count for dtype, count in diagnosis.patterns.items()},
        "checks": [
            {
                "name": check.name,
                "must_keep_bits": check.must_keep_bits,
                "passed": check.passed,
                "altered": {dtype.name: each.to_json() for dtype, each in check.altered.items()},
            }
            for check in diagnosis.checks
        ],
    }


def render_doctor(diagnosis: "Diagnosis") -> str:
    machine = diagnosis.machine
    versions = ", ".join(f"{package} {version}" for package, version in machine["versions"].items())
    head = f"measured on {machine['device']} ({machine['chip']}) with {versions}"
    rows = [("patterns altered by", *(f"{dtype} (of {count:,})" for dtype, count in diagnosis.patterns.items()))]
    rows += [(check.name, *map(_in_words, check.altered.values())) for check in diagnosis.checks]
    if failed := [check.name for check in diagnosis.checks if not check.passed]:
        advice = f"These must keep every bit, and here they do not: {', '.join(failed)}. Please report this table."
    else:
        advice = "The raw and lazy policies, dumps and exports keep every bit on this device."
    verdict = verdict_word("passed" if diagnosis.passed else "failed")
    return f"{verdict}  {safe(head)}\n\n{table(rows)}\n\n{wrapped(advice)}"


def _in_words(altered: Alterations) -> str:
    parts = [
        counted(count, *_NOUNS.get(kind, ("other", "others"))) for kind in KINDS if (count := altered.counts[kind])
    ]
    return ", ".join(parts) or "nothing"


def _first_changes(tensor: Tensor, witness: Witness) -> list[tuple[list[int], int, int]]:
    first = zip(witness.indices[:SHOWN_ELEMENTS], witness.before, witness.after, strict=False)
    return [
        (list(map(int, np.unravel_index(at, tensor.shape))), int(before), int(after)) for at, before, after in first
    ]


def _render_changes(tensor: Tensor, witness: Witness) -> str:
    dtype = tensor.dtype
    rows: list[tuple[object, ...]] = [(*tensor.axis_names, "", "before", "", "", "after", "")]
    for index, *patterns in _first_changes(tensor, witness):
        before, after = ((dtype.hex(pattern), describe(pattern, dtype)) for pattern in patterns)
        rows.append((*index, "", *before, "", *after))
    title = f"{tensor.label}  {dtype} {list(tensor.shape)}: {witness.policy} changes {witness.indices.size:,}"
    return f"{safe(title)}\n{table(rows, right=range(len(tensor.shape)))}"
