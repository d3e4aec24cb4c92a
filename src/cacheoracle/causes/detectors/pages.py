"""A paged cache whose pool holds the right rows, and whose block table points elsewhere."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from cacheoracle.causes import kinds
from cacheoracle.causes import thresholds as th
from cacheoracle.causes.analysis import ErrorAnalysis
from cacheoracle.causes.pair import TensorPair
from cacheoracle.causes.reading import BLOCK_ELEMENTS, folded
from cacheoracle.causes.replay import Hypothesis
from cacheoracle.causes.stage import StageState
from cacheoracle.tensors.bits import values
from cacheoracle.tensors.dtypes import Array
from cacheoracle.tensors.pages import Paged
from cacheoracle.tensors.positions import Positions
from cacheoracle.tensors.sources import Source
from cacheoracle.text import ranges, some

_MOST_PAGES = 4096
_MOST_OTHER_BLOCKS = 4096  # so that the time follows the sequence, and not the size of the pool


def page_order(state: StageState, analysis: ErrorAnalysis) -> Iterator[Hypothesis]:
    """Keys are tried first. Their rotation tells apart two pages that hold the same tokens."""
    if not isinstance(analysis.pair.stored.native.source, Paged):
        return
    for wrong in reversed(state.badly_wrong_tensors(analysis)):
        paged, oracle = wrong.pair.stored.native.source, wrong.pair.stored.oracle
        if not isinstance(paged, Paged) or oracle.positions != Positions() or len(paged.table) > _MOST_PAGES:
            continue
        table = _matching_blocks(paged, folded(oracle.data, oracle.position_axis))
        if moved := [page for page, block in enumerate(table) if block != paged.table[page]]:
            right, given = (some([blocks[page] for page in moved], 8) for blocks in (table, paged.table))
            summary = f"The block table is wrong for {ranges('page', moved)} of {paged.slots} positions each: "
            summary += f"it lists {given}, and the rows are in {right}."
            advice = "Check that the table belongs to this sequence and this step, and how slots are mapped on a write."
            cause = analysis.pair.cause(kinds.PAGE_ORDER, "exact", summary, advice, table=table)
            cause = replace(cause, params=cause.params | {"position": moved[0] * paged.slots})
            replay = partial(_with_table, paged.table, table)
            yield Hypothesis(cause, wrong, replay, "misplaced", fitted_numbers=len(moved))


def _with_table(given: tuple[int, ...], table: list[int], pair: TensorPair) -> TensorPair | None:
    native, paged = pair.stored.native, pair.stored.native.source
    if not isinstance(paged, Paged) or paged.table != given or paged.blocks <= max(table):
        return None
    return pair.replaced(native=replace(pair.stored, native=native.viewed(paged.with_table(table))).a.data)


def _matching_blocks(paged: Paged, oracle: Source) -> list[int]:
    """Find for each page the block whose first rows are the oracle's. The table's own blocks are tried first."""
    slots, dims, length = min(paged.slots, 8), min(paged.shape[3], 32), min(paged.shape[2], oracle.shape[2])

    def corner(source: Source, blocks: slice, start: int, count: int) -> Array:
        bits = source.read((blocks, slice(0, 1), slice(start, start + count), slice(0, dims)))
        numbers = values(np.ascontiguousarray(bits), source.dtype).astype(np.float64)
        return np.nan_to_num(numbers, posinf=0, neginf=0).reshape(len(numbers), -1)

    def misfit(held: Array, page: int) -> Array:
        """Return the squared relative error of each block against the page."""
        rows = wanted[page]
        return np.asarray(np.square(held[:, : rows.size] - rows).sum(1) / (np.square(rows).sum() + 1e-300))

    starts, table = range(0, length, paged.slots), list(paged.table)
    wanted = [corner(oracle, slice(0, 1), start, min(slots, length - start))[0] for start in starts]
    blocks = [block for block in dict.fromkeys(table) if 0 <= block < paged.blocks]
    held = np.concatenate([corner(paged.pool, slice(block, block + 1), 0, slots) for block in blocks])
    searched_pool = False
    for page in (page for page in range(len(wanted)) if table[page] in blocks):
        at = blocks.index(table[page])
        if misfit(held[at : at + 1], page)[0] < th.GROSS**2:
            continue
        if misfit(held, page).min() >= (th.OTHER_TOKEN * th.GROSS) ** 2 and not searched_pool:
            count, step = min(paged.blocks, _MOST_OTHER_BLOCKS), BLOCK_ELEMENTS // (slots * dims)
            others = (corner(paged.pool, slice(at, min(at + step, count)), 0, slots) for at in range(0, count, step))
            blocks, held, searched_pool = [*blocks, *range(count)], np.concatenate([held, *others]), True
        if (errors := misfit(held, page)).min() < (th.OTHER_TOKEN * th.GROSS) ** 2:
            table[page] = blocks[int(errors.argmin())]
    return table
