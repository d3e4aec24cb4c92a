"""An envelope: the error that each probe showed over a series, kept as a limit for later runs."""

import json
import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from cacheoracle import schema
from cacheoracle._version import __version__
from cacheoracle.errors import CacheOracleError
from cacheoracle.experiments.sweep.errors import Key, ProbeError, context_fault, label_of, probe_errors
from cacheoracle.files import read_json, write_text
from cacheoracle.judge.result import Result
from cacheoracle.schema import Table

FORMAT = "cacheoracle-envelope"
VERSION = 1
DEFAULT_MARGIN = 2.0


@dataclass(frozen=True)
class Bounds:
    max_error: float
    relative_error: float

    def joined(self, other: "Bounds | None") -> "Bounds":
        other = other or self
        return Bounds(max(self.max_error, other.max_error), max(self.relative_error, other.relative_error))


@dataclass(frozen=True)
class Limits:
    usual: Bounds | None  # None: every bit must be equal
    after_event: Bounds | None = None  # applies only at and after a routing event


@dataclass(frozen=True)
class Envelope:
    probes: dict[Key, Limits]  # as measured; the margin multiplies them
    margin: float
    samples: int
    samples_with_events: int

    def allowed_events(self, samples: int) -> int:
        """Return how many of so many samples may carry a routing event."""
        return math.ceil(self.margin * self.samples_with_events * samples / self.samples)


def breaches(result: Result, envelope: Envelope) -> list[str]:
    """Return each way in which the result lies outside the envelope, as a sentence. With none, it lies inside."""
    errors = probe_errors(result)
    envelope = _in_stage_of(errors, envelope)
    found = [f"No envelope covers this: {fault}."] if (fault := context_fault(result)) else []
    if result.criteria.complete:
        found += [f"{tensor.label} is missing from {result.native.label}." for tensor in result.missing]
    for error in errors:
        if breach := _breach(error, envelope):
            found.append(f"{label_of(error.key)}: {breach}.")
    compared = {error.key for error in errors}
    absent = (key for key in envelope.probes if key not in compared)
    return found + [f"{label_of(key)} is in the envelope, but was not compared." for key in absent]


def _in_stage_of(errors: list[ProbeError], envelope: Envelope) -> Envelope:
    """As with dumps, a side that names no stage pairs with one that has a single stage."""
    ours, theirs = {error.key[0] for error in errors}, {stage for stage, _ in envelope.probes}
    if len(ours) != 1 or len(theirs) != 1 or None not in ours | theirs:
        return envelope
    (stage,) = ours
    return replace(envelope, probes={(stage, name): limits for (_, name), limits in envelope.probes.items()})


def _breach(error: ProbeError, envelope: Envelope) -> str | None:
    if error.unbounded or error.equal:
        return error.unbounded
    if (limits := envelope.probes.get(error.key)) is None:
        return "it differs, and the envelope does not list it"
    allowed = [bounds for bounds in (limits.usual, limits.after_event if error.after_event else None) if bounds]
    if not allowed:
        return "it differs, and every bit was equal when the envelope was measured"
    for title, figure in (("largest error", "max_error"), ("relative L2 error", "relative_error")):
        seen, limit = getattr(error, figure), envelope.margin * max(getattr(each, figure) for each in allowed)
        if not seen <= limit:
            return f"the {title} is {seen:.3g}, above the envelope's {limit:.3g}"
    return None


def envelope_document(envelope: Envelope) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "version": VERSION,
        "writer": f"cacheoracle {__version__}",
        "margin": envelope.margin,
        "samples": envelope.samples,
        "samples_with_events": envelope.samples_with_events,
        "probes": [{"stage": key[0], "tensor": key[1], **asdict(limits)} for key, limits in envelope.probes.items()],
    }


def check_replaceable(path: Path) -> None:
    """Raise unless `path` is free, empty or an envelope."""
    if not path.is_file() or not path.stat().st_size:
        return
    try:
        document = read_json(path)
    except CacheOracleError:
        document = None
    if not _is_envelope(document):
        raise CacheOracleError(f"{path} exists and is not an envelope. Nothing was changed. Choose another file.")


def _is_envelope(document: object) -> bool:
    return isinstance(document, dict) and document.get("format") == FORMAT


def write_envelope(envelope: Envelope, path: Path) -> None:
    """Write one line per probe, so that a committed envelope has readable diffs."""
    document = envelope_document(envelope)
    probes = ",\n".join(f"  {json.dumps(probe)}" for probe in document.pop("probes"))
    fields = "".join(f' "{key}": {json.dumps(value)},\n' for key, value in document.items())
    write_text(path, f'{{\n{fields} "probes": [\n{probes}\n ]\n}}\n')


def read_envelope(path: Path) -> Envelope:
    document = read_json(path)
    if not _is_envelope(document):
        raise CacheOracleError(f"{path} is not an envelope. Write one with `cacheoracle sweep --write-envelope`.")
    table = Table(document, path, "Correct it, or write it again with `sweep`.")
    table.version(VERSION)
    probes: dict[Key, Limits] = {}
    for entry in table.tables("probes"):
        entry.allow(("stage", "tensor", "usual", "after_event"))
        if (key := (entry.get("stage", schema.ANY_TEXT), entry.need("tensor", schema.ANY_TEXT))) in probes:
            raise table.error(f"lists {label_of(key)} twice.")
        probes[key] = Limits(*(_bounds(entry.table(k)) if k in entry else None for k in ("usual", "after_event")))
    if not probes:
        raise table.error("lists no probes.")
    margin, samples = (table.need(key, schema.number(1)) for key in ("margin", "samples"))
    return Envelope(probes, float(margin), int(samples), int(table.need("samples_with_events", schema.number())))


def _bounds(table: Table) -> Bounds:
    return Bounds(*(float(table.need(key, schema.number())) for key in ("max_error", "relative_error")))
