"""A case is a folder with an engine's dump in `native/` and the right answer in `case.json`. This file grades them."""

import json
import math
import os
import traceback
from dataclasses import dataclass, field
from pathlib import Path

NAMED, LOCATED, WRONG, PASSED, UNJUDGED = OUTCOMES = ("named", "located only", "wrong", "passed", "could not judge")
PLACES = ("unknown", "boundary", "isolated-rows", "routing-event")  # these say where, and blame no step
SYMPTOMS = (*PLACES, "non-finite", "rounding-noise")
CLOSE, FAR = 0.02, 0.1  # a parameter is right within the first, and wrong beyond the second


@dataclass(frozen=True)
class Answer:
    """What `check` should say of one planted mistake."""

    causes: tuple[str, ...]
    params: dict = field(default_factory=dict)
    layers: tuple[int, ...] | None = None  # those that show the mistake in the dump; None leaves the layer open


@dataclass(frozen=True)
class Grade:
    outcome: str
    said: str
    wrongly_proven: bool = False
    crashed: bool = False


def is_proven(cause):
    return cause.proof in ("exact", "fit")


def agrees(found, wanted, tolerance):
    return found == wanted if isinstance(wanted, int) else math.isclose(found, wanted, rel_tol=tolerance)


def contradicts(cause, answer):
    stated = {key: value for key, value in cause.params.items() if isinstance(value, int | float)}
    if cause.id not in answer.causes:
        return True
    if "layer" in stated and answer.layers is not None and answer.layers != (stated["layer"],):
        return True
    return any(not agrees(stated[key], value, FAR) for key, value in answer.params.items() if key in stated)


def names(cause, answer):
    stated = {key: value for key, value in cause.params.items() if isinstance(value, int | float)}
    complete = all(key in stated and agrees(stated[key], value, CLOSE) for key, value in answer.params.items())
    return is_proven(cause) and complete and not contradicts(cause, answer)


def grade(result, answers):
    """Grade a result of `check`. A correct engine has no answers, so any cause that blames a step is wrong."""
    said = "; ".join(f"{cause.id} [{cause.proof}] {cause.params}" for cause in result.causes)
    if result.passed:
        return Grade(PASSED, said)
    claims = [cause for cause in result.causes if cause.id not in SYMPTOMS]
    if wrong := [cause for cause in claims if all(contradicts(cause, answer) for answer in answers)]:
        return Grade(WRONG, said, wrongly_proven=any(map(is_proven, wrong)))
    found = answers and all(any(names(cause, answer) for cause in claims) for answer in answers)
    return Grade(NAMED if found else LOCATED, said)


def run_check(native, model, answers):
    import cacheoracle  # here, so that writing cases needs no part of the package

    try:
        result = cacheoracle.check(native, model=str(model), tolerance="noise")
    except cacheoracle.CacheOracleError as error:
        return Grade(UNJUDGED, str(error))
    except Exception:  # one crash must not lose the other trials
        return Grade(UNJUDGED, traceback.format_exc(limit=-3), crashed=True)
    return grade(result, answers)


def write_case(folder, model, answers, *, text_alone=False, **facts):
    """Write case.json: the command to run in the folder, its status, and the causes that it must give."""
    model = os.path.relpath(model, folder) if isinstance(model, Path) else model
    case = {"run": ["check", "native", "--model", model, "--tolerance", "noise"], "exit": 1 if answers else 0}
    if len(answers) > 1:
        case["each"] = [answer.causes[0] for answer in answers]
    elif answers and answers[0].causes != ("unknown",):
        case |= {"cause": answers[0].causes, "params": answers[0].params}
    elif answers and text_alone:
        case |= {"exit": [1, 2], "unproven": True}
    elif answers:
        case["cause"] = PLACES
    elif text_alone:
        case |= {"exit": 2, "mentions": "logits"}
    (folder / "case.json").write_text(json.dumps(case | facts, indent=1) + "\n")


def markdown(heading, columns, rows):
    """Format rows of counts, each a Counter by outcome. `columns` maps each title to the outcome that it counts."""
    lines = [[heading, "trials", *columns], ["---", *["---:"] * (len(columns) + 1)]]
    lines += [[name, counts.total(), *(counts[key] for key in columns.values())] for name, counts in rows.items()]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines) + "\n"
