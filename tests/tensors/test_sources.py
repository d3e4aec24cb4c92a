"""Every source and view against NumPy's own indexing."""

import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cacheoracle.errors import CacheOracleError
from cacheoracle.tensors.dtypes import UINT32
from cacheoracle.tensors.sources import InFile, InMemory, TensorFile, boxes, whole
from cacheoracle.tensors.views import Patched, Reshaped, Rows, Transposed, unpacked

shapes = st.lists(st.integers(1, 7), min_size=1, max_size=4).map(tuple)


def numbered(shape):
    return np.arange(np.prod(shape), dtype="<u4").reshape(shape)


def some_box(data, shape):
    ends = (sorted(data.draw(st.lists(st.integers(0, size), min_size=2, max_size=2, unique=True))) for size in shape)
    return tuple(slice(*pair) for pair in ends)


@given(shapes, st.integers(1, 50))
def test_boxes_cover_an_array_once_in_row_major_order(shape, most):
    array = numbered(shape)
    pieces = [array[box].ravel() for box in boxes(shape, most)]
    assert max(piece.size for piece in pieces) <= most
    np.testing.assert_array_equal(np.concatenate(pieces), array.ravel())


@given(st.data(), st.one_of(shapes, st.just((3, 40, 9000))), st.booleans())
def test_a_file_gives_any_box(tmp_path_factory, data, shape, big_endian):
    array, path = numbered(shape), tmp_path_factory.getbasetemp() / "box.bin"
    path.write_bytes(b"abc" + array.astype(">u4" if big_endian else "<u4").tobytes())
    box = some_box(data, shape)
    np.testing.assert_array_equal(InFile(TensorFile(path), 3, UINT32, shape, big_endian).read(box), array[box])


@given(st.data(), shapes)
def test_stacked_views_give_any_box(data, shape):
    array = numbered(shape)
    order = data.draw(st.permutations(range(len(shape))))
    cut = data.draw(st.integers(0, shape[0]))
    indices = np.array(sorted(data.draw(st.sets(st.integers(0, array.size - 1), min_size=1))))
    view = Reshaped(Transposed(InMemory(array, UINT32), order), shape)
    view = Patched(Rows(view, 0, [(cut, shape[0]), (0, cut)]), indices, np.full(indices.size, 9999, "<u4"))
    expected = np.roll(array.transpose(order).reshape(shape), -cut, 0).copy()
    expected.flat[indices] = 9999
    box = some_box(data, shape)
    np.testing.assert_array_equal(view.read(box), expected[box])


@pytest.mark.parametrize("bits", [2, 3, 4, 6, 8])
def test_codes_unpack_as_mlx_packs_them(bits):
    import mlx.core as mx

    codes, scales, _ = mx.quantize(mx.random.normal((3, 64), key=mx.random.key(0)), group_size=32, bits=bits)
    expected = mx.dequantize(codes, mx.ones_like(scales), mx.zeros_like(scales), group_size=32, bits=bits)
    view = unpacked(InMemory(np.array(codes), UINT32), bits)
    np.testing.assert_array_equal(view.read(whole(view.shape)), np.array(expected))


def test_a_file_that_shrinks_while_it_is_read_is_an_error(tmp_path):
    path = tmp_path / "key0.u32"
    numbered((1 << 21,)).tofile(path)
    chunks = InFile(TensorFile(path), 0, UINT32, (1 << 21,)).chunks()
    next(chunks)
    os.truncate(path, 100)
    with pytest.raises(CacheOracleError, match=r"key0\.u32 changed while it was being read"):
        next(chunks)
