"""The modules that can have caused the first bad tensor: those that it depends on, less what clean tensors clear."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import takewhile

import numpy as np

from cacheoracle.align.spelling import OUTPUTS
from cacheoracle.causes import kinds
from cacheoracle.diagnose import thresholds
from cacheoracle.diagnose.candidates import Near
from cacheoracle.diagnose.estimate import Errors, is_bad, ratio, row_squares
from cacheoracle.diagnose.fit import Score
from cacheoracle.diagnose.result import Suspect
from cacheoracle.diagnose.tensor_fit import TensorFit
from cacheoracle.mistakes.mistake import Derivation, Mistake, StepGroup
from cacheoracle.reference.editing.editor import CannotRun
from cacheoracle.reference.editing.operations import Attention, Norm, Rope, Site
from cacheoracle.reference.editing.structure import LOGITS, Structure
from cacheoracle.tensors.dtypes import Array
from cacheoracle.tensors.names import TensorKey

_NUDGE = 0.05  # small enough to leave most choices of a top-k as they are
_LEAST_EFFECT = 1e-3  # of that in any other tensor; what is less is the rounding of the edited module
_ONE_BY_ONE = 2  # layers; over more, a module is changed in all of them at once
_KNOWN_NORM = 0.5  # the catalogue has covered a norm's usual faults, so what else it shows counts less
_RIGHT_BEFORE = 0.1  # where the error says little, a module that was right in an earlier layer counts this much
_LEAST_SHARE = 0.05  # of the squared error; a change that accounts for less shows no place
_ALIKE = 0.06  # two changes whose remaining errors differ by less than this part are equally near
MOST_SUSPECTS = 3


def data_flow(fit: TensorFit) -> list[list[Site]]:
    """Return the innermost modules on which the first bad tensor depends, and which no clean tensor clears.

    A module is cleared if a change in it that gave the bad tensor its error would also have spoilt a clean one.
    """
    bad, found = fit.first_bad, []
    assert bad
    if bad is fit.observations[0] and bad.name in OUTPUTS:
        return _innermost(fit)
    for sites in _innermost(fit):
        effects = {each: ratio(effect) for each, effect in (_effects(fit, sites, _by_channel)).items()}
        if effects.get(bad, 0) > _LEAST_EFFECT * max(effects.values(), default=0):
            needed = ratio(fit.errors[bad]) / effects[bad]
            clean = {each: max(ratio(fit.errors[each]), 1) for each in effects if not is_bad(fit.errors[each])}
            if all(needed * effects[each] <= thresholds.BAD_TENSOR * error for each, error in clean.items()):
                found.append(sites)
    return found


def blocks_in(flow: Sequence[list[Site]]) -> set[tuple[int | None, str]]:
    """Return the blocks of these modules, and their layers as a whole. The logits count as a block."""
    found = {(site.layer, block) for sites in flow for site in sites for block in (site.path.partition(".")[0], "")}
    return found | {LOGITS[:2]} if found else found


def ranked_suspects(
    fit: TensorFit, flow: Sequence[list[Site]], tried: Iterable[tuple[Mistake, Score]], with_shares: bool
) -> list[Suspect]:
    """Join the modules of each block, and rank the blocks by the most that any change inside them accounts for."""
    blocks: dict[tuple[str, tuple[int | None, ...]], list[Site]] = {}
    shares: dict[tuple[str, tuple[int | None, ...]], float] = {}
    for sites in flow:
        key = block_of(sites[0]), tuple(site.layer for site in sites)
        blocks.setdefault(key, []).append(sites[0])
        scaled = _effects(fit, sites, lambda output: output * np.float32(1 + _NUDGE)) if with_shares else {}
        shares[key] = max(shares.get(key, 0), _share_by_rows(fit, scaled))
    moments, narrowed = fit.editor.structure.site_moments, dict[object, list[int]]()
    for mistake, score in () if fit.is_unrelated else tried:
        sites = [site for site in mistake.sites if site in moments and moments[site][1:] < fit.horizon[1:]]
        keys = [key for key in blocks if any(block_of(site) == key[0] and site.layer in key[1] for site in sites)]
        if len(keys) == 1 and score.share > shares[keys[0]] and len(set(map(block_of, sites))) == 1:
            shares[keys[0]], narrowed[keys[0]] = score.share, [each for each in mistake.layers if each in keys[0][1]]
    operations, suspected = fit.editor.structure.operations, {site[:2] for sites in flow for site in sites}
    cleared = {
        site.path
        for site, moment in fit.editor.structure.module_moments.items()
        if moment < fit.since and site[:2] not in suspected
    }

    def odds(key: tuple[str, tuple[int | None, ...]]) -> float:
        is_norm = all(site._replace(kind=Norm) in operations for site in blocks[key])
        was_right = all(site.path in cleared for site in blocks[key])
        return shares[key] * (_KNOWN_NORM if is_norm else 1) * (_RIGHT_BEFORE if was_right and fit.is_unrelated else 1)

    return [
        Suspect(
            _common_module(blocks[key]),
            narrowed.get(key) or sorted({layer for layer in key[1] if layer is not None}),
            fit.first_bad_position or None,
            share=round(shares[key], 2) if with_shares else None,
        )
        for key in sorted(blocks, key=odds, reverse=True)
    ]


def place_of(mistake: Mistake, structure: Structure, share: float = 0) -> Suspect:
    """Return the module of a mistake. One that has no common module is placed where it first acts."""
    sites = sorted(mistake.sites, key=lambda site: structure.site_moments.get(site, (0, 0, 0)))
    module = _common_module(sites) or (module_of(sites[0]) if sites else None)
    origin = mistake.derived or Derivation(0, mistake.config_key)
    part = dict(origin.part) if origin.part else None
    return Suspect(
        module or None,
        mistake.layers,
        mistake.position,
        part,
        origin.file,
        origin.line,
        origin.code,
        round(share, 2) or None,
    )


def first_changed(fit: TensorFit, mistake: Mistake) -> Site | None:
    """Return the first module of a layer whose output a changed config changes."""
    run = replace(fit.without_edits, with_probes=True, stop=fit.horizon)
    try:
        plain, changed = (fit.editor.run(each).arrays for each in (run, mistake.made_in(run)))
    except CannotRun:
        return None
    modules = {str(site): site for site in fit.editor.structure.module_moments if site.layer is not None and site.path}
    names = (name for stage, name in plain if not np.array_equal(plain[stage, name], changed.get((stage, name), ())))
    return next((modules[name] for name in names if name in modules), None)


def with_nearest_changes(fit: TensorFit, blocks: Sequence[Suspect], near: Sequence[Near]) -> list[Suspect]:
    """Put the places of the derived changes that account for the most before the blocks.

    Such a change is nearly always in the right module, and nearly always the wrong story, so only its place is given.
    """

    shares = [(each.mistake, each.beyond_size or 0) for each in near]
    is_blind = max((share for _, share in shares), default=0) <= _LEAST_SHARE
    shares = [each[:2] for each in near] if is_blind else shares
    # A change in another block than the first must account for more than scaling that block's rows does.
    first = {(layer, each.block) for each in blocks[:1] for layer in each.layers}
    to_beat = 1 if is_blind and fit.is_unrelated else max((each.share or 0 for each in blocks), default=0)
    shares = [(mistake, share) for mistake, share in shares if mistake.blocks & first or share > to_beat]
    best = max((share for _, share in shares), default=0)

    def rank(each: tuple[Mistake, float]) -> tuple[float, ...]:
        """Of changes that come equally near, that of a head goes first, then another part, then a layer's child."""
        mistake, left = each[0], math.log(max(1 - each[1], 1e-6) / max(1 - best, 1e-6)) // _ALIKE
        part, in_a_child = (mistake.derived and mistake.derived.part) or {}, all(block for _, block in mistake.blocks)
        return (
            left,
            "heads" not in part,
            not part,
            not mistake.layers,
            not in_a_child,
            -round(each[1], 2),
            mistake.complexity,
        )

    places: dict[object, Suspect] = {}
    least = max(_LEAST_SHARE, best / 2)
    for mistake, share in sorted((each for each in shares if each[1] > least), key=rank):
        place = replace(
            place_of(mistake, fit.editor.structure, min(share, 0.99)), position=fit.first_bad_position or None
        )
        if place.module or place.code:
            places.setdefault(place.code or place.module, place)
    return [*list(places.values())[:MOST_SUSPECTS], *blocks]


def writer_of(tensor: str | None, structure: Structure, position: int | None) -> list[Suspect]:
    """Return the module that writes a layer's cache, for a fault in storing it."""
    layer = TensorKey.of(tensor or "").layer
    writers = [each.module.path for each in structure.branches if each.module.layer == layer and each.label != "MLP"]
    module = writers[0] if writers else structure.head.path if tensor == "logits" and structure.head else None
    return [Suspect(module, [] if layer is None else [layer], position or None)] if tensor else []


def of_weight(name: str | None) -> Suspect:
    """Return the module of a checkpoint's weight."""
    match = re.search(r"(?:layers|h|blk)\.([0-9]+)\.(.+?)(\.weight|\.bias)?$", name or "")
    return Suspect(match[2], [int(match[1])], code=name) if match else Suspect(None, [], code=name)


def _innermost(fit: TensorFit) -> list[list[Site]]:
    """Return the modules with none inside them, and the attentions and rotations, since the last clean layer."""
    structure = fit.editor.structure
    parents = {(site.layer, site.parent) for site in structure.module_moments if site.path}
    moments = {site: moment for site, moment in structure.module_moments.items() if site[:2] not in parents}
    kinds_of_function = (Attention, Rope)
    moments |= {
        site: moment
        for site, moment in structure.site_moments.items()
        if site.kind in kinds_of_function and site.path.endswith("()")
    }
    since = fit.since.depth if fit.since.stage == fit.horizon.stage and fit.since.depth else -1
    groups: dict[object, list[Site]] = {}
    for site, moment in sorted(moments.items(), key=lambda each: each[1]):
        if since <= moment.depth and moment[1:] < fit.horizon[1:]:
            together = fit.horizon.depth - max(since, 0) > _ONE_BY_ONE
            groups.setdefault((site.layer is None, *site[1:]) if together else site, []).append(site)
    return list(groups.values())


def _effects(fit: TensorFit, sites: list[Site], change: Callable[[Array], Array]) -> Errors:
    """The change starts after the last clean stage, as the fault does."""
    steps = None if fit.clean_stage is None else StepGroup("", "", fit.clean_stage + 1)
    nudge = Mistake(kinds.UNKNOWN, "", sites, lambda operation: operation.then(change), steps=steps)
    trial = fit.trial(nudge, fit.horizon)
    return {each: fit.errors[each] - error for each, error in trial.errors.items()} if trial else {}


def _by_channel(output: Array) -> Array:
    return np.asarray(output * (1 + _NUDGE * np.random.default_rng(0).standard_normal(output.shape[-1], np.float32)))


def _share_by_rows(fit: TensorFit, effects: Errors) -> float:
    """Return the share of the squared error that lies along the effect, which each row may have to its own degree."""
    along = total = 0.0
    for each in (each for each in fit.bad_tensors if each in effects):
        error, effect = fit.errors[each].astype(np.float64), effects[each].astype(np.float64)
        size = row_squares(effect)
        if fit.is_unrelated:
            error, effect = fit.beyond_size(each, error), fit.beyond_size(each, effect)
            size = row_squares(effect) + 1e-2 * size
        along += float((np.square((error * effect).mean(1)) / np.where(size > 0, size, np.inf)).sum())
        total += float(row_squares(error).sum())
    return along / total if total else 0.0


def block_of(site: Site) -> str:
    return site.path if site.layer is None else site.path.partition(".")[0]


def module_of(site: Site) -> str:
    """An operation that is no module belongs to the module that calls it."""
    is_input = site.kind.__name__ in ("Activation", "Attention")
    return site.parent if is_input or site.path.endswith("()") else site.path


def _common_module(sites: Iterable[Site]) -> str:
    levels = zip(*(module_of(site).split(".") for site in sites), strict=False)
    return ".".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))
