"""Estimate every mistake in every layer from a few backward passes.

A mistake's effect at its own site, `d`, needs no run of the model. With `J` the Jacobian from there to the dump, its
effect on the dump is about `J d`, and `<e, J d> = <J'e, d>`. So the gradient of the engine's error `e` scores all
mistakes at once. The gradients of random errors give each `|J d|`, and those of the noise runs its standard error.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cacheoracle.diagnose.estimate import Errors, Estimate
from cacheoracle.diagnose.noise import Noise
from cacheoracle.diagnose.observations import Observation
from cacheoracle.mistakes.mistake import Mistake
from cacheoracle.reference.editing.editor import Editor
from cacheoracle.reference.editing.operations import Attention, ExpertWeights, Operation, Site
from cacheoracle.reference.editing.run import Edit, Run
from cacheoracle.reference.editing.structure import Moment
from cacheoracle.tensors.dtypes import Array

_RANDOM_ERRORS, _NOISE_SAMPLES = 6, 3
_GRADIENT_BYTES = 1 << 29  # held at one time, or a byte for each weight of the model if that is more
_QUANTIZED_SITES = 3


def projections(
    editor: Editor,
    run: Run,
    errors: Errors,
    noise: Mapping[Observation, Noise],
    templates: Sequence[Mistake],
    with_chance: bool,
) -> dict[tuple[Mistake, int | None], tuple[Estimate, float]]:
    """Return each mistake's estimate and its share of the squared error, in all layers (None) and in each one."""
    assert run.stop
    count = sum(error.size for error in errors.values())
    level = math.sqrt(sum(float(np.square(error, dtype=np.float64).sum()) for error in errors.values()) / count) or 1
    random = np.random.default_rng(0)
    vectors: list[Errors] = [{each: error / np.float32(level) for each, error in errors.items()}]
    vectors += [
        {each: random.standard_normal(each.native.shape, np.float32) for each in errors} for _ in range(_RANDOM_ERRORS)
    ]
    vectors += [
        {each: noise[each].samples[at] for each in errors} for at in range(_NOISE_SAMPLES if with_chance else 0)
    ]

    by_site: dict[Site, list[Mistake]] = {}
    sums: dict[tuple[Mistake, int | None], Array] = {}
    for template in templates:
        if template.change and not any(site.kind is ExpertWeights for site in template.sites):
            sums[template, None] = np.zeros(len(vectors))
            for site in _screened_sites(editor, template, run.stop):
                by_site.setdefault(site, []).append(template)
    for depth, sites in _batches(editor, list(by_site), len(vectors)):
        some = {site: by_site[site] for site in sites}
        for template, site, products in _products(editor, replace(run, start=Moment(0, depth)), vectors, noise, some):
            for layer in {None, None if template.changes_weights else site.layer}:
                sums[template, layer] = sums.get((template, layer), 0) + products

    squares = {key: float(np.mean(each[1 : 1 + _RANDOM_ERRORS] ** 2)) for key, each in sums.items()}
    # The noise is correlated, so it projects more than a random error does. A few samples may understate how much.
    excess = {
        key: float(np.sum(each[1 + _RANDOM_ERRORS :] ** 2)) / _NOISE_SAMPLES / squares[key]
        for key, each in sums.items()
        if squares[key] > 0
    }
    usual, largest = max(float(np.nanmedian([1, *excess.values()])), 1), max(error.size for error in errors.values())
    found = {key: (Estimate(), 0.0) for key, square in squares.items() if square == 0}
    for key in (key for key in excess if math.isfinite(excess[key] + squares[key] + sums[key][0])):
        along, square = float(sums[key][0]), squares[key]
        estimate = Estimate(
            level * along / square, level * math.sqrt(max(excess[key], usual) / square), square / largest
        )
        found[key] = estimate, along**2 / square / count
    return found


def _screened_sites(editor: Editor, template: Mistake, stop: Moment) -> list[Site]:
    """A change of the weights needs a product at each site, and it is large, so its first layer stands for it."""
    moments = editor.structure.site_moments
    sites = [site for site in template.sites if site in moments and moments[site][1:] < stop[1:]]
    if template.changes_weights and template.layers:
        return [site for site in sites if site.layer == template.layers[0]][
            : None if template.by_layer else _QUANTIZED_SITES
        ]
    return sites


def _batches(editor: Editor, sites: list[Site], vectors: int) -> Iterator[tuple[int, list[Site]]]:
    """Yield as many sites at a time as fit in memory, with the depth at which the first one lies."""
    structure, batch, size = editor.structure, list[Site](), 0
    sites.sort(key=structure.site_moments.__getitem__)
    for site in sites:
        operation = structure.operations[site]
        batch.append(site)
        size += 4 * vectors * getattr(operation, operation.ACTIVATION_FIELDS[0]).size
        if size > max(_GRADIENT_BYTES, editor.parameters) or site is sites[-1]:
            yield max(structure.site_moments[batch[0]].depth, 0), batch
            batch, size = [], 0


def _products(
    editor: Editor,
    run: Run,
    vectors: list[Errors],
    noise: Mapping[Observation, Noise],
    by_site: dict[Site, list[Mistake]],
) -> list[tuple[Mistake, Site, Array]]:
    """Return the product of each mistake's effect at each site with each of the vectors."""
    assert run.resume and run.stop
    observed = [each for each in vectors[0] if each.moment >= run.start]
    shapes = {each: run.resume.arrays[each.place].shape for each in observed}
    cotangents = (
        [each.as_array(rows[each] * noise[each].weights, shapes[each]) for each in observed] for rows in vectors
    )
    gradients: dict[Any, Array] = {}
    for at, found in enumerate(editor.gradients(run, by_site, [each.place for each in observed], cotangents)):
        for key, gradient in found.items():
            if key not in gradients:
                gradients[key] = np.zeros((len(vectors), gradient.size), np.float32)
            gradients[key][at] = gradient.ravel()
    products = []

    def project(operation: Operation) -> Operation:
        site, plain = operation.site, operation.run()
        if (gradient := gradients.pop((operation.step, site), None)) is not None:
            for template in by_site[site]:
                effect = template.apply(operation).run() - plain
                if site.kind is Attention and not site.path.endswith("()"):  # it is the input of a projection
                    effect = effect.swapaxes(1, 2)
                products.append((template, site, (gradient @ effect.ravel().astype(np.float32)).astype(np.float64)))
        return operation

    editor.run(replace(run, edits=[*run.edits, Edit(list(by_site), project)]))
    editor.work += (
        len(vectors)
        * editor.forward_work
        * (run.stop.depth + 1 - run.start.depth)
        / max(len(editor.structure.layers), 1)
    )
    return products
