"""The sentences and tables about a sweep that every view shares."""

from collections import Counter
from collections.abc import Iterable

from cacheoracle.causes import kinds
from cacheoracle.experiments.sweep.errors import label_of
from cacheoracle.experiments.sweep.run import Sweep
from cacheoracle.experiments.sweep.samples import Fault, SweepSample
from cacheoracle.experiments.sweep.tally import Row
from cacheoracle.report import sentences
from cacheoracle.text import counted, percent, some

MOST_FAULTS = 3
COLUMNS = "elements", "differ", "mean", "median", "99%", "largest", "relative L2", "after events"


def samples(sweep: Sweep, count: int) -> str:
    return counted(count, "step") if sweep.over == "steps" else counted(count, "batch", "batches")


def headline(sweep: Sweep) -> str:
    compared = f"{samples(sweep, len(sweep.samples))}"
    unequal = sum(sample.verdict != "identical" for sample in sweep.samples)
    text = f"{unequal:,} of {compared} {'differs' if unequal == 1 else 'differ'}"
    text = text if unequal else f"every bit is equal in {compared}"
    if sweep.enforced:
        text += ", outside the envelope" if sweep.breaches else ", inside the envelope"
    asides = [f"{counted(sweep.first.compared, 'probe')} each"]
    asides += [f"{samples(sweep, len(sweep.missing))} only in {sweep.oracle}"] if sweep.missing else []
    if sweep.first.missing:
        asides.append(f"{counted(len(sweep.first.missing), 'probe')} only in {sweep.oracle}")
    asides += sentences.tolerances(sweep.first.criteria)
    return f"{text} ({'; '.join(asides)})"


def findings(sweep: Sweep) -> list[tuple[str, str]]:
    """Return each finding with its title, the most serious first."""
    found = [("Fault", text) for text in _faults(sweep)]
    if breaches := sweep.breaches:
        more = f" --json lists {len(breaches) - 1:,} more." if breaches[1:] else ""
        found.append(("Envelope", breaches[0] + more))
    if measured := [sample.name for sample in sweep.samples if sample.verdict == "measurement"]:
        found.append(("Snapshot", f"In {some(measured)}, only a snapshot made a difference."))
    if any(sample.verdict != "identical" for sample in sweep.samples):
        if not any(sample.fault or sample.unbounded for sample in sweep.together) and not found:
            found.append(("Faults", f"None found in {_among(sweep)}."))
        found.append(("Events", _events(sweep)))
        if sweep.over == "steps":
            found.append(("Diverged", _parting(sweep)))
    if harmless := Counter(each for sample in sweep.together for each in sample.harmless):
        kinds = [f"{cause} at {label_of(key)} in {samples(sweep, n)}" for (cause, key), n in harmless.items()]
        found.append(("Bits", f"{some(kinds, 2)}. It is not counted as a fault."))
    return found


def own_faults(sweep: Sweep) -> dict[tuple[str, str], list[tuple[SweepSample, Fault]]]:
    """Group the faults by cause and probe. Steps after the runs diverge prove nothing, and are left out."""
    grouped: dict[tuple[str, str], list[tuple[SweepSample, Fault]]] = {}
    for sample in sweep.samples[: len(sweep.together) + 1]:
        if sample.fault and not sample.fault.inherited:
            grouped.setdefault((sample.fault.cause.id, label_of(sample.fault.probe)), []).append((sample, sample.fault))
    return grouped


def _faults(sweep: Sweep) -> list[str]:
    found, groups = [], list(own_faults(sweep).values())
    for group in groups[:MOST_FAULTS]:
        fault, names = group[0][1], some([sample.name for sample, _ in group])
        if fault.cause.id != kinds.UNKNOWN or fault.relative_error is None:
            found.append(f"In {names}: {sentences.cause_title(fault.cause)}. {fault.cause.summary}".strip())
            continue
        share = f", {percent(fault.share)} of its elements beyond noise" if fault.share else ""
        last = f" The last clean probe is {clean}." if (clean := fault.cause.details.get("last_clean")) else ""
        found.append(
            f"{'Widespread' if fault.area_wide else 'Unexplained'} error arises at {label_of(fault.probe)} in {names}: "
            f"relative L2 {percent(fault.relative_error)}{share}.{last}"
        )
    return [*found, f"--json has faults in {len(more):,} more places."] if (more := groups[MOST_FAULTS:]) else found


def _among(sweep: Sweep) -> str:
    return samples(sweep, len(sweep.together)) + ("" if sweep.parted is None else " before the runs diverge")


def _events(sweep: Sweep) -> str:
    among = _among(sweep)
    carriers = {sample.name: sample.events for sample in sweep.together if sample.events}
    if not carriers:
        return f"No routing event in {among}."
    rate = percent(len(carriers) / len(sweep.together))
    places = Counter(label_of(events.probe) for events in carriers.values())
    return (
        f"{counted(sum(events.count for events in carriers.values()), 'routing event')} at {some(list(places), 2)}, "
        f"in {len(carriers):,} of {samples(sweep, len(sweep.together))} ({rate}): {some(list(carriers), 5)}."
    )


def _parting(sweep: Sweep) -> str:
    if sweep.parted is None:
        drifting = [sample.name for sample in sweep.samples if sample.fault and sample.fault.inherited]
        aside = f" They drift above the noise in {some(drifting)}, and come back." if drifting else ""
        return f"The runs have not diverged by {sweep.samples[-1].name}.{aside}"
    before, sample = sweep.together[-1], sweep.samples[sweep.parted]
    if sweep.never_agreed:
        return f"The forward pass differs from {sweep.parted_at} on. Check that both runs began with the same weights."
    if sample.fault and not sample.fault.inherited:
        reason = "where that fault arises"
    elif faulty := next((each for each in sweep.together if each.fault and not each.fault.inherited), None):
        reason = f"after the fault in {faulty.name}"
    elif eventful := next((each for each in reversed(sweep.together) if each.events), None):
        reason = f"{'straight ' if eventful is before else ''}after the routing event in {eventful.name}"
    else:
        reason = "as rounding adds up, with no event or fault before"
    return f"The runs diverge at {sample.name}, {reason}."


def warnings(sweep: Sweep, wrote_envelope: bool = False) -> list[str]:
    found = [
        f"First in {name}: {text}"
        for name, each in sweep.concerns.values()
        for text in sentences.health_warnings([each])
    ]
    if wrote_envelope and (faulty := next((each for each in sweep.together if each.fault), None)):
        found.append(f"The envelope includes more than noise from {faulty.name}, so a gate would pass that too.")
    if sweep.native.resolve() == sweep.oracle.resolve():
        found.append("Both series are the same folder, so nothing was tested.")
    return found


def table_rows(rows: Iterable[tuple[str, Row]]) -> list[tuple[str, ...]]:
    """Return each row's name, followed by its cells for `COLUMNS`."""
    lines = []
    for name, row in rows:
        spread, events = row.usual.spread, row.after_event.spread
        figures = [spread.mean, spread.quantile(0.5), spread.quantile(0.99), spread.largest, spread.relative]
        usual = [percent(min(spread.differing / spread.elements, 1)), *map(_figure, figures)] if spread.elements else []
        cells = usual or ["-"] * (len(figures) + 1)
        lines.append((name, f"{spread.elements:,}", *cells, _figure(events.largest) if events.elements else "-"))
    return lines


def _figure(number: float) -> str:
    return f"{number:.1e}" if number else "0"
