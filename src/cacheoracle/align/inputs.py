"""Finds the model's inputs that an engine saved beside its outputs: token ids, masks, lengths and block tables."""

import re
from dataclasses import replace

import numpy as np

from cacheoracle.align.declarations import is_left_out
from cacheoracle.align.options import ReadOptions
from cacheoracle.errors import CacheOracleError
from cacheoracle.formats.limits import MOST_CELLS
from cacheoracle.tensors.dump import Dump, Tensor
from cacheoracle.tensors.names import STAGES
from cacheoracle.text import some

TOKENS, MASK, LENGTHS, TABLE = "input_ids", "attention_mask", "(seq|context)_lens?", "(block|page)_tables?"
_OTHERS = "position_ids|positions|cache_position|slot_mapping|req_pool_indices"
_ANY = "|".join((TOKENS, MASK, LENGTHS, TABLE, _OTHERS))


def is_named(name: str, kind: str) -> bool:
    return re.search(rf"(^|[./])({kind})$", name, re.IGNORECASE) is not None


def is_input(tensor: Tensor, kind: str = _ANY) -> bool:
    """A mask may be of any dtype, and the other inputs are integers."""
    plain = len(tensor.shape) <= 2 and tensor.source is not None and tensor.role is None and not tensor.hints.untyped
    return plain and is_named(tensor.name, kind) and (not tensor.dtype.is_float or is_named(tensor.name, MASK))


def find_input(dump: Dump, kind: str, stage: str | None, layer: int | None = None) -> Tensor | None:
    """Return the input of this stage and layer, or else one that names neither."""
    found = (each for each in dump.tensors if each.stage in (stage, None) and each.layer in (layer, None))
    fitting = [tensor for tensor in found if is_input(tensor, kind)]
    return min(fitting, key=lambda tensor: (tensor.layer is None, tensor.stage is None), default=None)


def row_of(tensor: Tensor, sequence: int | None) -> list[int] | None:
    """Return one sequence's row of an input, or None if there are several and none was picked."""
    if tensor.size > MOST_CELLS:
        raise CacheOracleError(f"{tensor.origin} has {tensor.size:,} entries; the limit is {MOST_CELLS:,}.")
    rows = np.atleast_2d(tensor.values())
    at = 0 if len(rows) == 1 else sequence
    if at is None or at >= len(rows):
        return None
    return [int(entry) for entry in (rows[at] > 0 if tensor.dtype.is_float else rows[at])]


def with_tokens(dump: Dump, options: ReadOptions) -> Dump:
    """Take the prompt from `input_ids` if no file gives it, and leave out the tokens that the mask marks as padding."""
    stage, tokens, sequence = dump.stages[0] if dump.tensors else None, dump.tokens, options.sequence
    ids = find_input(dump, TOKENS, stage)
    if tokens and ids and ids.stage in (None, STAGES[0]) and not is_left_out(ids, options):
        fed = row_of(ids, sequence) if ids.shape[-1:] == (len(tokens),) != (1,) else None
        if fed and fed != tokens:
            raise CacheOracleError(
                f"{ids.origin} has other tokens than another file in {dump.label}, so the folder is a patchwork of "
                "several runs. Leave one out with --ignore, or dump again."
            )
    if tokens is None and ids:
        tokens = row_of(ids, sequence)
        # The ids of one decode step are not the prompt of the whole cache beside them.
        caches = [tensor.shape for tensor in dump.tensors if tensor.role or tensor.hints.stack]
        if tokens and caches and (len(tokens) == 1 or not any(len(tokens) in shape for shape in caches)):
            tokens = None
    mask = find_input(dump, MASK, stage) if tokens else None
    if tokens and mask and (live := row_of(mask, sequence)) and len(live) == len(tokens):
        tokens = [token for token, is_live in zip(tokens, live, strict=True) if is_live]
    return replace(dump, tokens=tokens or None)


def without_inputs(dump: Dump, other: Dump) -> Dump:
    """An input is compared only if the other dump has it too."""
    names = {tensor.name for tensor in other.tensors}
    inputs = {tensor: tensor.name for tensor in dump.tensors if tensor.name not in names and is_input(tensor)}
    if not inputs:
        return dump
    note = f"In {dump.label}, these are inputs and were not compared: {some(list(inputs.values()))}."
    return replace(dump, tensors=[each for each in dump.tensors if each not in inputs], notes=[*dump.notes, note])
