"""A sweep on one screen, and as JSON."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from cacheoracle.experiments.sweep.errors import label_of, tier_of
from cacheoracle.experiments.sweep.run import Sweep
from cacheoracle.experiments.sweep.samples import SweepSample
from cacheoracle.experiments.sweep.spread import Spread
from cacheoracle.experiments.sweep.tally import Row
from cacheoracle.report import sweep_sentences as words
from cacheoracle.report.terminal import remarks, verdict_word
from cacheoracle.text import clipped, counted, safe, table, wrapped

SHOWN_PROBES = 13


def render_sweep(sweep: Sweep, written: Path | None = None) -> str:
    """`written` is the file that its envelope was written to."""
    blocks = [f"{verdict_word(sweep.verdict)}  {safe(words.headline(sweep))}"]
    titled = [(f"{title}:".ljust(10), text) for title, text in words.findings(sweep)]
    blocks.append("\n".join(click.style(title, bold=True) + wrapped(text, title)[10:] for title, text in titled))
    if any(sample.verdict != "identical" for sample in sweep.samples):
        blocks.append(_statistics(sweep))
    if written:
        blocks.append(wrapped(f"Wrote the envelope of {words.samples(sweep, len(sweep.together))} to {written}."))
    blocks.append(remarks(words.warnings(sweep, bool(written)), sweep.first.notes))
    return "\n\n".join(filter(None, blocks))


def _statistics(sweep: Sweep) -> str:
    probes = sweep.tally.probes
    worst = set(sorted(probes, key=lambda key: -probes[key].usual.spread.relative)[:SHOWN_PROBES])
    worst |= {group[0][1].probe for group in list(words.own_faults(sweep).values())[: words.MOST_FAULTS]}
    staged = len({stage for stage, _ in probes}) > 1
    named = [(clipped(label_of(key) if staged else key[1], 28), row) for key, row in probes.items() if key in worst]
    named += [(f"all {tier}", row) for tier, row in sweep.tally.tiers().items()]
    rows = [("", *words.COLUMNS), *words.table_rows(named)]
    if not any(sample.events for sample in sweep.together):
        rows = [row[:-1] for row in rows]
    hidden = len(probes.keys() - worst)
    more = f"\n  --json and --html have {counted(hidden, 'more probe')}, with less error." if hidden else ""
    title = f"|native - oracle| over all elements of {words.samples(sweep, len(sweep.together))}:"
    return f"{title}\n{table(rows, right=range(1, len(rows[0])))}{more}"


def sweep_document(sweep: Sweep, written: Path | None = None) -> dict[str, Any]:
    carriers = [sample for sample in sweep.together if sample.events]
    return {
        "verdict": sweep.verdict,
        "over": sweep.over,
        "compared": len(sweep.samples),
        "measured": len(sweep.together),
        "parted": sweep.parted_at,
        "events": {
            "count": sum(sample.events.count for sample in carriers if sample.events),
            "samples": [sample.name for sample in carriers],
            "rate": len(carriers) / len(sweep.together),
        },
        "faults": [
            _fault(group[0][0]) | {"samples": [sample.name for sample, _ in group]}
            for group in words.own_faults(sweep).values()
        ],
        "tiers": [{"tier": tier, **_row(row)} for tier, row in sweep.tally.tiers().items()],
        "probes": [
            {"stage": stage, "tensor": name, "tier": tier_of(name), **_row(row)}
            for (stage, name), row in sweep.tally.probes.items()
        ],
        "samples": [_sample(sample) for sample in sweep.samples],
        "missing": sweep.missing,
        "breaches": sweep.breaches if sweep.enforced else None,
        "health": [{"sample": name, **asdict(concern)} for name, concern in sweep.concerns.values()],
        "envelope_written": written and str(written),
        "warnings": words.warnings(sweep, bool(written)),
        "notes": sweep.first.notes,
        "native": {"path": str(sweep.native), "provenance": sweep.first.native.provenance},
        "oracle": {"path": str(sweep.oracle), "provenance": sweep.first.oracle.provenance},
    }


def _row(row: Row) -> dict[str, Any]:
    return {"usual": _spread(row.usual.spread), "after_event": _spread(row.after_event.spread)}


def _spread(spread: Spread) -> dict[str, Any] | None:
    if not spread.elements + spread.unmeasured:
        return None
    return {
        "elements": spread.elements,
        "differing": spread.differing,
        "unmeasured": spread.unmeasured,
        "mean": spread.mean,
        "rms": spread.rms,
        "median": spread.quantile(0.5),
        "p99": spread.quantile(0.99),
        "p999": spread.quantile(0.999),
        "max": spread.largest,
        "max_in": spread.largest_in,
        "relative_error": spread.relative,
    }


def _sample(sample: SweepSample) -> dict[str, Any]:
    events = sample.events
    return {
        "name": sample.name,
        "verdict": sample.verdict,
        "relative_error": sample.errors,
        "events": events
        and {"stage": events.probe[0], "tensor": events.probe[1], "count": events.count, "max": events.largest},
        "fault": _fault(sample) or None,
        "harmless": [{"id": cause, "stage": stage, "tensor": name} for cause, (stage, name) in sample.harmless],
    }


def _fault(sample: SweepSample) -> dict[str, Any]:
    if (fault := sample.fault) is None:
        return {}
    return {
        "id": fault.cause.id,
        "proof": fault.cause.proof,
        "params": fault.cause.params,
        "stage": fault.cause.stage,
        "tensor": fault.cause.tensor,
        "relative_error": fault.relative_error,
        "share_beyond_noise": fault.share,
        "area_wide": fault.area_wide,
        "inherited": fault.inherited,
    }
