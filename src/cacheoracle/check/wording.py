"""From what the search found to causes and candidates, with their sentences."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from cacheoracle.causes import kinds
from cacheoracle.causes.findings import Cause
from cacheoracle.check import thresholds
from cacheoracle.check.fit import Fit, ratio
from cacheoracle.check.result import Candidate, TensorError
from cacheoracle.check.search import Finding, Search
from cacheoracle.mistakes.config import cause_of, keys_of
from cacheoracle.mistakes.mistake import Mistake
from cacheoracle.reference.editing.operations import Activation, Attention, Site
from cacheoracle.reference.editing.structure import Structure
from cacheoracle.tensors.dtypes import BFLOAT16, FLOAT16, FLOAT32
from cacheoracle.tensors.names import STAGES
from cacheoracle.text import clipped, counted, percent, ranges, some

_ADVICE = {
    kinds.NORM_EPS: "where the engine gets its epsilon",
    kinds.NORM_GAIN: "whether the gain is w or 1 + w, and whether a converter has already added the 1",
    kinds.NORM_FORMULA: "the norm's formula",
    kinds.STEP_SKIPPED: "that the engine calls this module",
    kinds.BIAS_DROPPED: "that the biases are loaded, and added",
    kinds.ACTIVATION: "the MLP's activation function",
    kinds.SCALE_FACTOR: "the constants that multiply the embedding, each branch and the logits",
    kinds.SCORE_SCALE: "the factor on the product of queries and keys",
    kinds.SOFTCAP: "the cap: cap * tanh(x / cap)",
    kinds.ATTENTION_MASK: "which keys each query may see",
    kinds.HEAD_MAPPING: "how key and value heads are repeated for the query heads: the order is 0, 0, 1, 1",
    kinds.RESIDUAL_SOURCE: "which tensor each branch reads, and which it is added to",
    kinds.EXPERT_WEIGHTS: "how the router's scores become the experts' weights",
    kinds.WEIGHT_LAYOUT: "the order in which the loader reads this weight",
    kinds.WEIGHT_SWAP: "which name the loader gives each weight",
    kinds.WEIGHT_PRECISION: "that the engine loads the reference's weights, and not a quantized copy",
    kinds.OVERFLOW: "that this step is computed in float32",
}


def sentence(mistake: Mistake, structure: Structure) -> str:
    """Return what follows "The engine", with the layers in which it does so."""
    layers, count = mistake.layers, len(set(structure.steps))
    if not layers or (not mistake.by_layer and len(layers) == count) or count == 1:
        return mistake.description
    if len(layers) == count:
        return mistake.description + ("" if "every" in mistake.text else ", in every layer")
    return f"{mistake.description}, in {ranges('layer', layers)}"


def mistake_cause(mistake: Mistake, structure: Structure, config: Mapping[str, Any], **details: Any) -> Cause:
    params = dict(mistake.params)
    if mistake.parameter and mistake.value is not None:
        params[mistake.parameter.name] = round(mistake.value) if mistake.parameter.bounds else mistake.value
    if mistake.positions:
        params["position"] = mistake.positions.start
    if len(mistake.layers) == 1 and len(set(structure.steps)) > 1:
        params["layer"] = mistake.layers[0]
    settings = keys_of(config)
    has_keys = mistake.id not in (kinds.WEIGHT_SWAP, kinds.STEP_SKIPPED, kinds.RESIDUAL_SOURCE)
    keys = (
        [mistake.config_key]
        if mistake.config_key
        else [key for key in settings if has_keys and cause_of(key.rpartition(".")[2]) == mistake.id]
    )
    if mistake.config_key:
        params["key"] = mistake.config_key
    stated = "; ".join(f"{key} is {clipped(json.dumps(settings[key]), 60)}" for key in keys[:3])
    usual = "the rotary embedding" if "rope" in mistake.id else "that the engine reads this key"
    advice = f"Check {_ADVICE.get(mistake.id, usual)}."
    return Cause(
        mistake.id,
        "fit",
        params,
        summary=f"The engine {sentence(mistake, structure)}.",
        advice=advice + (f" In config.json, {stated}." if stated else ""),
        details={"layers": mistake.layers, "module": _place(mistake, structure), "config_keys": keys, **details},
    )


def _place(mistake: Mistake, structure: Structure) -> str | None:
    sites = set(mistake.sites)
    site = next((each for each in structure.operations if each in sites), None)
    if site is None:
        return None
    if site.kind is Activation:
        return f"{site._replace(path=site.parent)}, before {site.name}"
    return str(site._replace(path=site.parent) if site.kind is Attention or site.path.endswith("()") else site)


def finding_causes(search: Search, config: Mapping[str, Any]) -> list[Cause]:
    """Return one cause for each id, in the order in which they arise."""
    structure, causes = search.setup.editor.structure, dict[str, Cause]()
    names = [each.name for each in search.setup.observations]
    last = len(names) if search.fit.first_bad is None else names.index(search.fit.first_bad.name)
    errors = tensor_errors(search)[:last]
    figures = {
        "error_without": max(each.plain for each in errors),
        "noise": max(each.noise for each in errors),
    }
    for finding in sorted(search.findings, key=lambda each: names.index(each.first_seen)):
        cause = mistake_cause(
            finding.mistake,
            structure,
            config,
            estimate=finding.estimate.value,
            standard_error=finding.estimate.error,
            alternatives=[{"id": each.id, "mistake": sentence(each, structure)} for each in finding.alternatives],
            tell_apart=_tell_apart(search, finding) if finding.alternatives else None,
            **figures,
        )
        cause = replace(
            cause, stage=STAGES[0], tensor=finding.first_seen, residual=max(each.explained or 0 for each in errors)
        )
        if earlier := causes.get(cause.id):
            layers = sorted({*earlier.details["layers"], *finding.mistake.layers})
            params = {key: value for key, value in earlier.params.items() if cause.params.get(key, value) == value}
            summary = f"{earlier.summary} It also {sentence(finding.mistake, structure)}."
            cause = replace(earlier, params=params, summary=summary, details=earlier.details | {"layers": layers})
        causes[cause.id] = cause
    return list(causes.values())


def _tell_apart(search: Search, finding: Finding) -> str:
    places = (_place(each, search.setup.editor.structure) for each in (finding.mistake, *finding.alternatives))
    modules = some(list(dict.fromkeys(place.partition(",")[0] for place in places if place)), 2) or "each module"
    finer = "" if search.setup.dtype == FLOAT32 else "run the engine in float32, or "
    return f"To tell them apart, {finer}dump the output of {modules} and compare it with `cacheoracle trace`."


def tensor_errors(search: Search) -> list[TensorError]:
    plain, explained = search.plain.relative_errors(), search.fit.relative_errors() if search.findings else {}
    return [
        TensorError(each.name, plain[each.name], explained.get(each.name), noise.size)
        for each, noise in search.fit.noise.items()
    ]


def unknown_cause(search: Search, command: str, patterns: Sequence[Cause]) -> Cause:
    fit, structure = search.fit, search.setup.editor.structure
    bad = fit.first_bad or max(fit.errors, key=lambda each: ratio(fit.errors[each]))
    earlier = [each for each in fit.observations if each.moment < bad.moment]
    since = earlier[-1].moment if earlier else (-2, 0)
    between = _blocks(site for site, moment in structure.site_moments.items() if since <= moment < bad.moment)
    error, noise = fit.relative_errors()[bad.name], fit.noise[bad].size
    summary = f"{'A further fault remains' if search.findings else 'No mistake in the catalogue fits'}. "
    summary += (
        f"{bad.name} is the first tensor beyond the noise: {percent(error)} off, where rounding gives {percent(noise)}."
    )
    position = fit.first_bad_position
    if position:
        summary += f" Its rows before position {position} are clean."
    hints = [cause.summary for cause in patterns[:1] if not search.findings]
    if search.closest:
        hints.append(
            f"The closest mistake, which does not account for it: it {sentence(search.closest.mistake, structure)}."
        )
    layers = sorted({structure.steps[step] for step in (since[0], bad.moment[0]) if 0 <= step < len(structure.steps)})
    span = f" --layer {layers[0]}-{layers[-1]}" if layers[1:] else f" --layer {layers[0]}" if layers else ""
    return Cause(
        kinds.UNKNOWN,
        "pattern",
        {"position": position} if position else {},
        STAGES[0],
        bad.name,
        summary,
        (
            f"Run `{command}{span} --dump trace`, dump the same tensors from your engine, "
            f"and compare them with `cacheoracle diff`."
        ),
        error,
        details={
            "last_clean": earlier[-1].name if earlier else None,
            "first_bad": bad.name,
            "between": between,
            "hints": hints + _precision_hints(fit),
        },
    )


def _precision_hints(fit: Fit) -> list[str]:
    """An engine may compute in a narrower dtype than its dump shows."""
    errors, own = fit.relative_errors(), fit.setup.dtype
    for dtype in (FLOAT16, BFLOAT16):
        if dtype.epsilon > own.epsilon and dtype.epsilon / 8 < max(errors.values()) < 5 * dtype.epsilon:
            return [
                (
                    f"The dump's values look like {own}, but the error has the size of {dtype}'s rounding. "
                    f"If the engine computes in {dtype}, pass --dtype {dtype}."
                )
            ]
    return []


def _blocks(sites: Iterable[Site]) -> list[str]:
    blocks = (site._replace(path=site.path.partition(".")[0]) if site.layer is not None else site for site in sites)
    return list(dict.fromkeys(str(site) for site in blocks if site.path))


def noise_cause(search: Search) -> Cause:
    errors = tensor_errors(search)
    worst = max(errors, key=lambda each: each.plain)
    # A fault and the noise add up to the error, so the fault is at most their sum.
    hidden = max(min(each.plain + each.noise, thresholds.BAD_TENSOR * each.noise) for each in errors)
    return Cause(
        kinds.ROUNDING_NOISE,
        "pattern",
        stage=STAGES[0],
        tensor=worst.tensor,
        summary=(
            f"The engine differs only by rounding. Its largest relative error is {percent(worst.plain)}, in "
            f"{worst.tensor}, and a correct {search.setup.dtype} run has {percent(worst.noise)}."
        ),
        advice=f"A bug of an untried kind could still hide, with a relative error of up to {percent(hidden)}.",
        residual=worst.plain,
        flag="--tolerance noise",
        details={"sensitivity": hidden, "floor": "measured"},
    )


def candidates(search: Search) -> list[Candidate]:
    structure, found = search.setup.editor.structure, list[Candidate]()
    for each in search.findings:
        found.append(
            Candidate(
                each.mistake.id,
                sentence(each.mistake, structure),
                "confirmed",
                each.estimate.value,
                each.estimate.error,
            )
        )
    if search.scan is None:
        return found
    names = {each.name for each in search.setup.observations}
    sharper = "Use a longer prompt." if search.setup.dtype == FLOAT32 else "Run the engine in float32."
    if not search.setup.run.inputs and search.setup.dtype != FLOAT32:
        sharper = "Run the engine in float32, or dump each layer's input too."
    found += [Candidate(each.id, sentence(each, structure), "ruled-out") for each in search.scan.too_large]
    for template, estimate in search.scan.estimates.items():
        entry = Candidate(template.id, sentence(template, structure), "ruled-out", estimate.value, estimate.error)
        if not math.isfinite(estimate.error):
            advice = "It changes none of these tensors on this prompt."
            if search.fit.first_bad:
                entry, advice = replace(entry, status="untested"), "Fix the first fault, and check again."
            elif "logits" not in names and template.first_step(structure) >= search.fit.end[0]:
                advice = "Dump the logits too."
            status = "no-effect" if entry.status == "ruled-out" else entry.status
            entry = replace(entry, status=status, estimate=None, standard_error=None, advice=advice)
        elif abs(estimate.from_present) < thresholds.RULED_OUT:
            entry = replace(entry, status="too-faint", advice=sharper)
        found.append(entry)
    return found


def limits_of(search: Search, finished: bool) -> list[str]:
    """Return a note on each thing that the search left open."""
    notes = [] if finished else ["The search was interrupted, so this is only what it had found."]
    names = {each.name for each in search.setup.observations}
    if search.fit.first_bad is None and "logits" not in names:
        unseen = (
            "The head was"
            if "hidden" in names
            else "What follows the last dumped tensor, up to the final norm and the head, was"
        )
        notes.append(f"{unseen} not checked. Dump the logits too.")
    if flips := len(search.fit.routing.flips):
        notes.append(f"Rounding decided {counted(flips, 'near tie')} of a router otherwise; the reference followed.")
    if search.findings and search.fit.first_bad is None and finished:
        notes.append("Check again after the fix: a mistake can hide a fainter one.")
    if search.exhausted and search.fit.first_bad:
        notes.append("The search reached its limit of work. With the KV cache or each layer's input it goes further.")
    if search.scan and search.scan.unscreened:
        notes.append(f"{len(search.scan.unscreened)} mistakes were tried in all layers, but not in each layer alone.")
    return notes
