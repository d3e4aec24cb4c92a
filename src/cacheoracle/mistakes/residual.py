"""Mistakes in the residual stream: a scale, a branch that is added to the wrong tensor, and a step that is left out."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from cacheoracle.causes import kinds
from cacheoracle.mistakes.mistake import Mistake, Model, Parameter, by_path, distinct_groups
from cacheoracle.reference.editing.operations import Embedding, ModuleOutput, Norm, Operation, Site
from cacheoracle.reference.editing.structure import LOGITS, Branch
from cacheoracle.tensors.dtypes import Array


def mistakes(model: Model) -> Iterator[Mistake]:
    structure = model.structure
    embeddings = [site for site in structure.find(Embedding) if site.layer is None]
    root = math.sqrt(model.config.hidden_size or 64)
    yield _scale("the embedding", embeddings[:1])
    for text, factor in (("divides, or fails to multiply,", 1 / root), ("multiplies", root)):
        text = f"{text} the embedding by the square root of the hidden size"
        yield Mistake(kinds.SCALE_FACTOR, text, embeddings[:1], partial(_scaled, factor=factor), {"factor": factor})
    yield _scale("the logits", [LOGITS], 1 / root)
    for site in embeddings[1:]:
        yield Mistake(kinds.STEP_SKIPPED, f"leaves out {site.path}", [site], partial(_scaled, factor=0))

    labels = dict.fromkeys(branch.label for branch in structure.branches)
    groups = {f"the {label}": [each for each in structure.branches if each.label == label] for label in labels}
    groups["every branch"] = structure.branches
    for label, ends in distinct_groups({label: [each.end for each in members] for label, members in groups.items()}):
        yield _scale(f"the output of {label}", ends)
        if label != "every branch":
            yield Mistake(kinds.STEP_SKIPPED, f"leaves out {label}", ends, partial(_scaled, factor=0))
        yield from _wrong_sources(label, groups[label], structure.branches)
    yield from _parallel_branches(model)

    outputs = structure.find(ModuleOutput)
    for path, sites in by_path(site for site in outputs if site.name.startswith("share")).items():
        yield Mistake(kinds.STEP_SKIPPED, f"leaves out {path}", sites, partial(_scaled, factor=0))
    unread = [site for site in outputs if "norm" in site.name and site._replace(kind=Norm) not in structure.operations]
    for path, sites in by_path(unread).items():
        yield Mistake(kinds.STEP_SKIPPED, f"leaves out {path}", sites, _skipped)
    yield Mistake(
        kinds.STEP_SKIPPED, "leaves out the whole layer", [site for site in outputs if not site.path], _skipped
    )


def _scale(label: str, sites: list[Site], *guesses: float) -> Mistake:
    factor = Parameter("factor", 1, (1.05, 0.5, 2, *guesses))
    return Mistake(kinds.SCALE_FACTOR, f"multiplies {label} by {{}}", sites, _scaled, parameter=factor)


def _scaled(operation: Operation, factor: float) -> Operation:
    return operation.then(lambda output: output * factor)


def _skipped(call: ModuleOutput) -> ModuleOutput:
    return replace(call, output=call.x)


def _wrong_sources(label: str, branches: list[Branch], everything: list[Branch]) -> Iterator[Mistake]:
    """The model adds the branch to the residual stream `h`. Adding `other - h` to the branch adds it to `other`."""
    norms = {branch.end: branch.norm for branch in branches if branch.norm}

    def adding_to(other: Callable[[ModuleOutput, Site], Array | float]) -> Callable[[ModuleOutput], ModuleOutput]:
        def change(call: ModuleOutput) -> ModuleOutput:
            norm = norms[call.site]
            return call.then(lambda output: output + other(call, norm) - call.earlier(norm)[0])

        return change

    normed = adding_to(lambda call, norm: call.earlier(norm)[1])
    yield Mistake(
        kinds.RESIDUAL_SOURCE, f"adds {label} to its normed input, and not to the residual stream", norms, normed
    )
    yield Mistake(
        kinds.RESIDUAL_SOURCE,
        f"does not add {label} to the residual stream, but replaces it",
        norms,
        adding_to(lambda call, norm: 0),
    )
    firsts = {each.end.layer: each.end for each in reversed(everything)}
    if len(later := [end for end in norms if end != firsts[end.layer]]) == len(norms):
        layer_input = adding_to(lambda call, norm: call.earlier(Site(norm.layer, "", ModuleOutput))[0])
        yield Mistake(
            kinds.RESIDUAL_SOURCE,
            f"adds {label} to the layer's input, which loses the branch before it",
            later,
            layer_input,
        )


def _parallel_branches(model: Model) -> Iterator[Mistake]:
    def from_layer_input(norm: Norm) -> Norm:
        return replace(norm, x=norm.earlier(Site(norm.site.layer, "", ModuleOutput))[0])

    norms = [each.norm._replace(kind=Norm) for each in model.structure.branches if each.norm and each.label == "MLP"]
    sites = [site for site in norms if site in model.structure.operations]
    yield Mistake(
        kinds.RESIDUAL_SOURCE,
        "gives the MLP the layer's input, without the attention's output",
        sites,
        from_layer_input,
    )
