import tracemalloc

import numpy as np
import pytest
from report_cases import cache, copied, judged

from cacheoracle.compare.comparison import Element
from cacheoracle.report.grid import EQUAL
from cacheoracle.report.html.fields import split
from cacheoracle.report.html.sections import cross_sections
from cacheoracle.tensors.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32


def test_sections_of_a_tensor_of_many_chunks_match_numpy_in_bounded_memory():
    oracle = {"layers.0.keys": cache(layers=1, heads=4, positions=64 * 400, dims=64)["layers.0.keys"]}
    native = copied(oracle)
    native["layers.0.keys"][:, 2, :, 32:] *= 1.25
    native["layers.0.keys"][:, 3] *= 1.5
    first = judged(native, oracle).first
    tracemalloc.start()
    by_head, by_position = cross_sections(first)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    squares = np.square(native["layers.0.keys"] - oracle["layers.0.keys"], dtype=np.float64) / first.scale**2
    expected = np.sqrt(squares.mean((0, 2)))
    assert by_head.cells == pytest.approx(np.where(expected > 0, expected, EQUAL))
    assert by_position.cells == pytest.approx(np.sqrt(squares.reshape(4, 64, 400, 64).mean((0, 2))))
    assert by_head.marked == (2, 32)
    assert peak < oracle["layers.0.keys"].nbytes / 2


@pytest.mark.parametrize(("shape", "cells"), [((), None), ((1,), (1, 1)), ((900,), (1, 256)), ((3, 5, 1, 7), (5, 7))])
def test_probes_of_any_rank(shape, cells):
    ones = np.ones(shape, np.float32)
    grids = cross_sections(judged({"x": np.asarray(-ones)}, {"x": ones}).first)
    assert [grid.cells.shape for grid in grids] == [cells] * bool(cells)
    assert all(grid.cells == pytest.approx(2) for grid in grids)


@pytest.mark.parametrize(
    ("dtype", "a", "b", "fields", "distance"),
    [
        (FLOAT32, 0x80000000, 0, ["1", "0" * 8, "0" * 23], "the sign alone"),
        (BFLOAT16, 0x3F80, 0x3F7F, ["0", "01111111", "0000000"], "1 ulp"),
        (FLOAT16, 0xFE01, 0x7E00, ["1", "11111", "1000000001"], "both NaN"),
        (FLOAT16, 0x7C00, 0x7BFF, ["0", "11111", "0" * 10], "not finite"),
        (INT32, 5, 4, ["0" * 29 + "101"], ""),
    ],
)
def test_bits_split_into_their_fields(dtype, a, b, fields, distance):
    found = split(Element((0,), a, b), dtype)
    assert ["".join(digit for digit, _ in field) for field in found.native.fields] == fields
    marks = "".join(str(int(differs)) for field in found.oracle.fields for _, differs in field)
    assert (int(marks, 2), found.distance) == (a ^ b, distance)
