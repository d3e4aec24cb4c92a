"""Renames what PyTorch users save, `hidden_states` and the outputs of hooks, to the probes of a trace."""

import re
from collections.abc import Iterator
from dataclasses import replace

from cacheoracle.align.spelling import OUTPUTS, recognise
from cacheoracle.tensors.dump import Dump, Tensor

_OWNER = r"(?:model|base_model|language_model|text_model|transformer|decoder|backbone|gpt_neox)\."
_OWNERS = f"(?:{_OWNER})*"
_LAYER = rf"{_OWNERS}(?:layers|h|blocks)\.([0-9]{{1,9}})((?:\..+)?)"
_HIDDEN_STATES = r"(?:.*[./])?(?:all_)?hidden_states?[._/]([0-9]{1,9})"
_OUTER = {
    rf"{_OWNERS}(?:{modules})(?:\.output)?": name
    for modules, name in (
        ("norm|ln_f|norm_f|final_layernorm|final_layer_norm|last_hidden_state", "hidden"),
        ("lm_head|embed_out|logits_processor", "logits"),
        ("embed_tokens", "layers.0.input"),
    )
}
# With one of these settings, the model changes that module's output before the probe sees it.
_CHANGED_BY = {
    "layers.0.input": ("embedding_multiplier", "scale_emb", "max_target_positions", "word_embed_proj_dim"),
    "logits": ("final_logit_softcapping", "logit_scale", "logits_scaling", "lm_head_multiplier"),
}


def as_probes(dump: Dump, other: Dump) -> Dump:
    """A tensor is renamed only if the other dump lacks its name and has the new one."""
    wanted = {tensor.name for tensor in other.tensors}
    strangers = [tensor for tensor in dump.tensors if tensor.name not in wanted and not tensor.role]
    if not strangers:
        return dump
    config = (other if other.config else dump).model_config
    layers = config.layers or 1 + max((each.layer or 0 for each in other.tensors if each.key.in_trunk), default=-1)
    shapes, taken = {each.name: each.shape for each in dump.tensors}, {(each.stage, each.name) for each in dump.tensors}
    renamed: dict[Tensor, Tensor] = {}
    for tensor in strangers:
        spelling = tensor.name
        if spelling.isdecimal():  # the file is a tuple, so its own name says what it holds
            spelling = f"{tensor.hints.file_stem}.{spelling}"
        for name in _probe_names(spelling, layers, shapes.get(spelling[:-1] + "1") == tensor.shape):
            is_module = "hidden_state" not in spelling and not recognise(spelling)
            changed = is_module and config.number(*_CHANGED_BY.get(name, ())) not in (None, 1)
            if name in wanted and (tensor.stage, name) not in taken and not changed:
                renamed[tensor] = replace(tensor, name=name)
                taken.add((tensor.stage, name))
                break
    rest = f", and {len(renamed) - 1:,} more likewise" if len(renamed) > 1 else ""
    notes = [f"{old.origin or old.name} was read as {new.name}{rest}." for old, new in list(renamed.items())[:1]]
    return replace(dump, tensors=[renamed.get(each, each) for each in dump.tensors], notes=dump.notes + notes)


def _probe_names(spelling: str, layers: int, has_twin: bool) -> Iterator[str]:
    """`has_twin` says that a module returns two arrays of one shape. SGLang's layers leave those to be added later."""
    if (found := recognise(spelling)) and found.name in OUTPUTS and found.stage is None:
        yield found.name
    if match := re.fullmatch(_HIDDEN_STATES, spelling):
        index = int(match[1])
        yield "hidden" if index == layers else f"layers.{index}.input"
        return
    for module in (spelling,) if has_twin else dict.fromkeys((spelling, spelling.removesuffix(".0"))):
        if match := re.fullmatch(_LAYER, module):
            path = re.sub(r"\.inputs\.(0|hidden_states)$", ".input", match[2]).removesuffix(".output")
            yield f"layers.{int(match[1])}{path or '.output'}"
        yield from (name for pattern, name in _OUTER.items() if re.fullmatch(pattern, module))
