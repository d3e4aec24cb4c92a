"""A result as the JSON object of `diff --json`."""

import json
import math
from dataclasses import asdict
from typing import Any

from cacheoracle.compare.comparison import Comparison, Element
from cacheoracle.judge.result import MAX_HIDDEN, Criteria, Outcome, Result
from cacheoracle.report.probes import probe_boundary
from cacheoracle.tensors.dump import Dump

SCHEMA = 1


def to_json(document: dict[str, Any]) -> str:
    """Write strict JSON, in which a number that is not finite becomes null."""

    def finite(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: finite(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [finite(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    try:
        return json.dumps(document, allow_nan=False)
    except ValueError:
        return json.dumps(finite(document))


def tolerance_document(criteria: Criteria) -> dict[str, Any]:
    bounds = asdict(criteria.tolerance) if criteria.tolerance else {}
    if criteria.max_hidden != MAX_HIDDEN:
        bounds["max_hidden"] = criteria.max_hidden
    return bounds | ({"noise": True} if criteria.accept_noise else {})


def result_document(result: Result) -> dict[str, Any]:
    return {
        "schema": SCHEMA,
        "verdict": result.verdict,
        "compared": result.compared,
        "differing": result.differing,
        "first": _first(result.first) if result.first else None,
        "causes": [asdict(cause) for cause in result.causes],
        "tensors": [_tensor(outcome, result) for outcome in result.outcomes],
        "probes": boundary._asdict() if (boundary := probe_boundary(result)) else None,
        "missing": [{"stage": tensor.stage, "tensor": tensor.name} for tensor in result.missing],
        "tokens": asdict(result.tokens) if result.tokens else None,
        "state": {
            "compared": result.state.compared,
            "differences": [asdict(each) for each in result.state.differences],
        },
        "provenance": {key: {"a": a, "b": b} for key, (a, b) in result.provenance.items()},
        "health": [asdict(concern) for concern in result.concerns],
        "tolerance": tolerance_document(result.criteria) or None,
        "notes": [*result.explanation.notes, *result.notes],
        "native": _side(result.native),
        "oracle": _side(result.oracle),
    }


def _side(dump: Dump) -> dict[str, Any]:
    return {"path": dump.label, "kind": dump.kind, "run_id": dump.run_id, "provenance": dump.provenance}


def _element(element: Element, found: Comparison) -> dict[str, Any]:
    return {"index": list(element.index), "a": found.pair.dtype.hex(element.a), "b": found.pair.dtype.hex(element.b)}


def _first(found: Comparison) -> dict[str, Any]:
    place = _element(found.elements[0], found) if found.elements else {"index": None, "a": None, "b": None}
    return {"stage": found.pair.stage, "tensor": found.pair.name, **place, "axes": list(found.pair.oracle.axis_names)}


def _tensor(outcome: Outcome, result: Result) -> dict[str, Any]:
    found, pair = outcome.comparison, outcome.comparison.pair
    entry: dict[str, Any] = {
        "stage": pair.stage,
        "tensor": pair.name,
        "differing": found.differing,
        "raw": {"a": outcome.stored.raw_a, "b": outcome.stored.raw_b},
        "verdict": outcome.verdict,
        "dtype": {"a": pair.native.dtype.name, "b": pair.oracle.dtype.name},
        "shape": {"a": list(pair.native.shape), "b": list(pair.oracle.shape)},
    }
    if found.differing:
        entry |= {
            "max_error": found.max_error,
            "relative_error": found.relative_error,
            "noise_floor": result.explanation.floors.get((pair.stage, pair.name)),
            "elements": [_element(element, found) for element in found.elements],
        }
    if found.differing and result.criteria.tolerance:
        entry["outside_tolerance"] = found.outside
    return entry
