import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from report_cases import cache, copied, judged, one_zero_sign

from cacheoracle.report.grid import ABSENT, BITS_ONLY, EQUAL, layer_grids


def test_a_cell_is_the_rms_error_of_its_position_over_the_oracles_rms():
    oracle = cache()
    native = copied(oracle)
    native["layers.1.values"][:, :, 5:] *= 1.5
    keys, values = layer_grids(judged(native, oracle), None, 64, 128)
    error, size = native["layers.1.values"] - oracle["layers.1.values"], oracle["layers.1.values"]
    expected = np.sqrt((error**2).mean((0, 1, 3)) / (size**2).mean())
    assert values.cells[1, 5:] == pytest.approx(expected[5:], rel=1e-5)
    assert (values.cells[1, :5] == EQUAL).all()
    assert (keys.cells == EQUAL).all()
    assert (keys.marked, values.marked) == (None, (1, 5))


@given(st.integers(1, 700), st.integers(1, 9), st.integers(1, 140), st.data())
def test_one_bit_shows_in_its_cell_however_coarse_the_grid(positions, rows, columns, data):
    layer, position = data.draw(st.integers(0, 6)), data.draw(st.integers(0, positions - 1))
    sides = one_zero_sign(f"layers.{layer}.keys", (0, 0, position, 1), layers=7, heads=1, positions=positions, dims=2)
    grid = layer_grids(judged(*sides), None, rows, columns)[0]
    row, column = grid.marked
    assert grid.edges[column] <= position < grid.edges[column + 1]
    band = grid.rows[row].split("-")
    assert int(band[0]) <= layer <= int(band[-1])
    assert len(grid.rows) == min(rows, 7)
    assert rows < 3 or band == [str(layer)]
    assert grid.cells[row, column] == BITS_ONLY
    assert np.count_nonzero(grid.cells != EQUAL) <= 3  # a bin of the comparison may straddle columns


def test_a_shorter_layer_ends_where_its_rows_do():
    native, oracle = one_zero_sign()
    for side in (native, oracle):
        side["layers.0.keys"] = side["layers.0.keys"][:, :, :6]
    cells = layer_grids(judged(native, oracle), None, 64, 128)[0].cells
    assert cells[0].tolist() == [EQUAL] * 6 + [ABSENT] * 14


def test_a_declared_range_keeps_the_oracles_positions():
    grid = layer_grids(judged(*one_zero_sign(), positions=(8, 16)), None, 64, 128)[0]
    assert (grid.edges[0], grid.edges[-1], grid.edges[grid.marked[1]]) == (8, 16, 11)
