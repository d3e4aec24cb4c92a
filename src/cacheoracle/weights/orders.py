"""Orders in which a converter may leave a weight's rows or columns."""

from collections.abc import Iterator

import numpy as np

from cacheoracle.tensors.dtypes import Array

MOST_MATCHED_ROWS = 1 << 15  # matching takes time with the square of this
MATCHED_COLUMNS = 128
FEWEST_MATCHED_COLUMNS = 16  # shorter rows find a close neighbour by chance
_ROWS_AT_ONCE = 512


def paired_halves(rows: int, heads: int) -> Array:
    """Return the order that puts dims i and i + half of each head side by side, as llama.cpp's RoPE has them."""
    return np.arange(rows).reshape(heads, 2, -1).swapaxes(1, 2).ravel()


def head_permutations(rows: int) -> Iterator[tuple[int, bool, Array]]:
    """Yield that order and its inverse for each possible number of heads, as (heads, is inverse, order)."""
    for heads in range(1, rows // 4 + 1):
        if rows % (2 * heads) == 0:
            order = paired_halves(rows, heads)
            yield heads, False, order
            yield heads, True, np.argsort(order)


def sample_columns(matrix: Array) -> Array:
    return matrix[:, :: max(matrix.shape[1] // MATCHED_COLUMNS, 1)][:, :MATCHED_COLUMNS].astype(np.float32)


def nearest_rows(actual: Array, expected: Array) -> Array | None:
    """Return, for each actual row, the expected row that is most like it."""
    if not 1 < len(actual) <= MOST_MATCHED_ROWS or actual.shape[1] < FEWEST_MATCHED_COLUMNS:
        return None
    actual, expected = sample_columns(actual), sample_columns(expected)
    halved = np.einsum("ij,ij->i", expected, expected) / 2
    starts = range(0, len(actual), _ROWS_AT_ONCE)
    order = np.concatenate([(actual[at : at + _ROWS_AT_ONCE] @ expected.T - halved).argmax(1) for at in starts])
    return np.where((expected[order] == expected).all(1), np.arange(len(order)), order)  # equal rows stay in place
