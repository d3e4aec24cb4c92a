import itertools
from pathlib import Path

import numpy as np
import pytest
from foreign_files import assert_identical, assert_refused, cache, changed, write_bare, write_named

from cacheoracle.formats.dump.files import write_dump
from cacheoracle.tensors.dump import Dump, Tensor

AXES = ("batch", "head", "position", "dim")


def diff(cli, arrange, *flags, shape=(1, 3, 5, 8), bare=False):
    write_named("oracle/cache.safetensors", cache(1, shape))
    native = changed(cache(1, shape), arrange)
    write_bare(native) if bare else write_named("native/cache.safetensors", native)
    return cli("diff", "native", "oracle", "--json", *flags)


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))))
def test_the_only_order_that_fits_is_taken_and_named(cli, order):
    ran = diff(cli, lambda array: array.transpose(order), shape=(2, 3, 5, 8))
    assert_identical(ran, 2)
    named = f"[{', '.join(AXES[axis] for axis in order)}]"
    assert any(named in note for note in ran.json["notes"]) == (order != (0, 1, 2, 3))


@pytest.mark.parametrize(
    "arrange",
    [
        lambda array: array[0],
        lambda array: array[0].swapaxes(0, 1),
        lambda array: array.swapaxes(1, 2).reshape(5, 24),
        lambda array: array.swapaxes(1, 2).reshape(1, 5, 24),
        lambda array: array.swapaxes(1, 2).reshape(5, 24).T,
        lambda array: array[None],
        np.ravel,
    ],
)
def test_other_ranks(cli, arrange):
    assert_identical(diff(cli, arrange), 2)


def test_two_orders_that_fit_need_the_flag(cli):
    def arrange(array):
        return array[0].swapaxes(0, 1)

    assert_refused(diff(cli, arrange, shape=(1, 3, 8, 8)), "cache.safetensors", "--axes position,head,dim")
    assert_identical(diff(cli, arrange, "--axes", "position,head,dim", shape=(1, 3, 8, 8)), 2)


def test_a_shape_that_fits_as_it_is_is_never_reordered(cli):
    assert diff(cli, lambda array: array.swapaxes(1, 2), shape=(1, 4, 4, 8)).status == 1


@pytest.mark.parametrize("axes", ["position,head,dim", "batch,position,head,dim", "position,dim"])
@pytest.mark.parametrize("form", ["bare", "true header", "the oracle's header"])
def test_declared_axes_describe_the_memory(cli, axes, form):
    def arrange(array):
        moved = array.swapaxes(1, 2)
        true_shape = (5, 24) if axes == "position,dim" else moved.shape
        return moved.reshape(array.shape if form == "the oracle's header" else true_shape)

    assert_identical(diff(cli, arrange, "--axes", axes, bare=form == "bare"), 2)


def test_declared_axes_that_do_not_fit(cli):
    assert_refused(diff(cli, lambda array: array.swapaxes(1, 2), "--axes", "dim,head,position"), "Correct --axes")


def test_fewer_positions_in_another_order_are_a_difference_in_length(cli):
    ran = diff(cli, lambda array: array[0, :, :4].swapaxes(0, 1))
    assert (ran.status, ran.json["differing"], ran.json["tensors"][0]["shape"]["a"]) == (1, 0, [1, 3, 4, 8])


def test_other_tensors_gain_axes_of_one_but_are_never_transposed(cli):
    row, square = np.arange(6, dtype=np.float32), np.arange(6, dtype=np.float32).reshape(2, 3)
    np.savez("oracle.npz", logits=row[None, None], probe=square)
    np.savez("native.npz", logits=row[None], probe=square)
    assert_identical(cli("diff", "native.npz", "oracle.npz", "--json"), 2)
    np.savez("native.npz", probe=square.T)
    assert_refused(cli("diff", "native.npz", "oracle.npz"), "[3, 2]")


def test_an_oracle_in_another_order_is_fitted_to_a_dump_that_names_its_axes(cli):
    arrays = cache(1)
    write_named("oracle.safetensors", changed(arrays, lambda array: array[0].swapaxes(0, 1)))
    arrays[0, "keys"][0, 1, 4, 2] += 1
    write_dump(Dump("", [Tensor.of("layers.0.keys", arrays[0, "keys"])]), Path("native"))
    assert cli("diff", "native", "oracle.safetensors", "--json").json["first"]["index"] == [0, 1, 4, 2]
