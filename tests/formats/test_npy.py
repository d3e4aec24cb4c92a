from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from foreign_files import assert_identical, assert_refused, cache, changed
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from cacheoracle.align.load import load

DTYPES = st.one_of(arrays.floating_dtypes(), arrays.integer_dtypes(), arrays.unsigned_integer_dtypes(), st.just(bool))


def save_all(folder, named):
    Path(folder).mkdir()
    for (layer, role), array in named.items():
        np.save(f"{folder}/{role}_{layer}.npy", array)


@given(
    array=arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4)),
    order=st.sampled_from("CF"),
    version=st.sampled_from([(1, 0), (2, 0), (3, 0)]),
)
def test_whatever_numpy_writes_is_read_bit_for_bit(tmp_path_factory, array, order, version):
    path = tmp_path_factory.getbasetemp() / "probe.npy"
    with path.open("wb") as stream:
        np.lib.format.write_array(stream, array.copy(order), version)
    (tensor,) = load(path).tensors
    assert (tensor.dtype.name, tensor.shape) == (array.dtype.name, array.shape)
    assert tensor.bits().tobytes() == (array.byteswap() if array.dtype.byteorder == ">" else array).tobytes()


@pytest.mark.parametrize(
    ("dtype", "saved_as", "needs_flag"),
    [
        (ml_dtypes.bfloat16, ml_dtypes.bfloat16, False),
        (ml_dtypes.bfloat16, np.uint16, True),
        (ml_dtypes.float8_e5m2, ml_dtypes.float8_e5m2, False),
        (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3fn, True),
    ],
)
def test_dtypes_that_numpy_lacks(cli, dtype, saved_as, needs_flag):
    save_all("native", changed(cache(dtype=dtype), lambda array: array.view(saved_as)))
    save_all("oracle", changed(cache(dtype=dtype), lambda array: array.astype(np.float32)))
    if needs_flag:
        assert_refused(cli("diff", "native", "oracle"), "keys_0.npy", "--dtype")
    assert_identical(cli("diff", "native", "oracle", "--json", *["--dtype", np.dtype(dtype).name] * needs_flag), 6)


class Marker:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def test_a_pickle_is_never_loaded(cli):
    np.save("k0.npy", np.array([Marker()], object))
    np.savez("kv.npz", k0=np.array([Marker()], object))
    for name in ("k0.npy", "kv.npz"):
        assert_refused(cli("inspect", name), name, "pickled")
    assert not Path("unpickled").exists()


@pytest.mark.parametrize(
    ("edit", "mention"),
    [
        (lambda data: data[:-1], "cut short"),
        (lambda data: data + b"\0", "belongs to no array"),
        (lambda data: data[:6] + b"\4" + data[7:], "version 4.0"),
        (lambda data: data[:8] + b"\xff\xff" + data[10:], "the limit is"),
        (lambda data: data.replace(b"<f4", b"<c8"), "'<c8'"),
        (lambda data: data[128:], "does not start as npy"),
        (lambda data: data.replace(b"(6,), }" + b" " * 32, b"(" + b"1," * 17 + b"), }"), "17 axes"),
    ],
)
def test_damaged_files(cli, edit, mention):
    np.save("k0.npy", np.ones(6, np.float32))
    Path("k0.npy").write_bytes(edit(Path("k0.npy").read_bytes()))
    assert_refused(cli("inspect", "k0.npy"), "k0.npy", mention)


def test_npy_data_is_known_under_another_extension(tmp_path):
    with (tmp_path / "k0.f32").open("wb") as stream:
        np.save(stream, np.ones((2, 3), np.float16))
    assert load(tmp_path).tensors[0].shape == (2, 3)
