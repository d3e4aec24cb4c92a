import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from foreign_files import assert_identical, assert_refused, cache, changed, write_bare, write_named

from cacheoracle.align.load import load


def with_fault(arrays):
    arrays[1, "values"][0, 2, 3, 4] += 1
    return arrays


@pytest.mark.parametrize(
    ("extension", "dtype"),
    [
        ("f64", np.float64),
        ("F32", np.float32),
        ("fp16", np.float16),
        ("bf16", ml_dtypes.bfloat16),
        ("bf16.bin", ml_dtypes.bfloat16),
        ("e4m3", ml_dtypes.float8_e4m3fn),
        ("f8_e5m2", ml_dtypes.float8_e5m2),
        ("i8", np.int8),
        ("u32", np.uint32),
        ("i64", np.int64),
        ("bool", np.bool_),
    ],
)
def test_the_extension_gives_the_dtype(tmp_path, extension, dtype):
    np.array([0, 1, 1]).astype(dtype).tofile(tmp_path / f"k0.{extension}")
    (tensor,) = load(tmp_path).tensors
    assert (tensor.name, tensor.dtype.name) == ("layers.0.keys", np.dtype(dtype).name)
    assert tensor.values().tolist() == [0, 1, 1]


@pytest.mark.parametrize("name", ["{r}{layer}.bin", "{r}{layer}.dat", "layers.{layer}.{role}"])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_a_missing_dtype_follows_from_the_size_and_the_values(cli, name, dtype):
    arrays = changed(cache(), lambda array: array.astype(ml_dtypes.bfloat16).astype(np.float16).astype(np.float32))
    write_named("oracle/cache.safetensors", arrays)
    write_bare(changed(arrays, lambda array: array.astype(dtype)), f"native/{name}")
    ran = cli("diff", "native", "oracle", "--json")
    assert_identical(ran, 6)
    assert f"read as {np.dtype(dtype).name}" in " ".join(ran.json["notes"])
    assert_refused(cli("inspect", "native"), "native/", "--dtype")


@pytest.mark.parametrize(("rows", "dtype"), [(4, np.float32), (10, np.float16), (10, ml_dtypes.bfloat16)])
def test_a_dtype_that_is_not_evident_is_not_guessed(cli, rows, dtype):
    write_named("oracle/cache.safetensors", cache())
    write_bare(cache(shape=(1, 3, rows, 8), dtype=dtype), "native/cache_{r}_l{layer}.bin")
    assert_refused(cli("diff", "native", "oracle"), "native/cache_k_l0.bin", "--dtype")
    assert cli("diff", "native", "oracle", "--dtype", np.dtype(dtype).name).status == 1


def test_a_header_is_skipped_only_when_declared(cli):
    write_named("oracle/cache.safetensors", cache())
    write_bare(cache(), header=bytes(range(16)))
    assert_refused(cli("diff", "native", "oracle"), "keys0.f32", "--skip")
    assert_refused(cli("diff", "native", "oracle", "--skip", "9999"), "keys0.f32")
    assert_identical(cli("diff", "native", "oracle", "--skip", "16", "--json"), 6)


def test_a_buffer_longer_than_the_prompt_needs_its_positions(cli):
    write_named("oracle/cache.safetensors", cache())
    write_bare(changed(cache(), lambda array: np.pad(array, [(0, 0), (0, 0), (0, 11), (0, 0)])))
    assert cli("diff", "native", "oracle").status == 1
    assert_identical(cli("diff", "native", "oracle", "--positions", "0:5", "--json"), 6)


def test_a_shape_is_for_keys_and_values_where_there_are_any(cli):
    write_bare(cache(1))
    np.ones(7, np.float32).tofile("native/logits.f32")
    listed = cli("inspect", "native", "--shape", "1,3,?,8", "--json").json["tensors"]
    assert [entry["shape"] for entry in listed] == [[1, 3, 5, 8], [1, 3, 5, 8], [7]]
    assert_refused(cli("inspect", "native", "--shape", "1,3,6,8"), "keys0.f32", "144", "--shape")


def test_a_headerless_oracle_takes_the_native_shape(cli):
    write_named("native/cache.safetensors", with_fault(cache()))
    write_bare(cache(), "oracle/{r}{layer}.bin")
    assert cli("diff", "native", "oracle", "--dtype", "float32", "--json").json["first"]["index"] == [0, 2, 3, 4]


@pytest.mark.parametrize("position_major", [False, True])
@pytest.mark.parametrize("source", ["flag", "config"])
def test_both_sides_headerless(cli, source, position_major):
    order = (0, 2, 1, 3) if position_major else (0, 1, 2, 3)
    write_bare(changed(with_fault(cache()), lambda array: array.transpose(order)))
    write_bare(changed(cache(), lambda array: array.transpose(order)), "oracle/{r}{layer}.f32")
    flags = ["--axes", "position,head,dim"] * position_major
    if source == "flag":
        flags += ["--shape", "5,3,8" if position_major else "1,3,5,8"]
    else:
        Path("oracle/config.json").write_text(json.dumps({"num_attention_heads": 3, "hidden_size": 24}))
    report = cli("diff", "native", "oracle", "--json", *flags).json
    assert (report["differing"], report["first"]["index"]) == (1, [0, 2, 3, 4])


def test_two_lone_files_compare_flat_whatever_their_names(cli):
    np.arange(6, dtype=np.float32).tofile("mine.f32")
    np.array([0, 1, 2, 9, 4, 5], np.float32).tofile("theirs.f32")
    np.arange(5, dtype=np.float32).tofile("short.f32")
    assert cli("diff", "mine.f32", "theirs.f32", "--json").json["first"]["index"] == [3]
    assert_refused(cli("diff", "short.f32", "mine.f32"), "short.f32")


def test_two_lone_files_of_different_layers_are_not_compared(cli):
    write_bare(cache(2))
    assert_refused(cli("diff", "native/keys0.f32", "native/keys1.f32"), "no counterpart")
