import io
import zipfile
from pathlib import Path

import numpy as np
import pytest
from foreign_files import ROLES, assert_identical, assert_refused, cache, write_named

SAVERS = pytest.mark.parametrize("save", [np.savez, np.savez_compressed])


def stack(arrays, layers=3):
    """[layer, role, batch, head, position, dim]"""
    return np.array([[arrays[layer, role] for role in ROLES] for layer in range(layers)])


@SAVERS
def test_members_are_tensors(cli, save):
    arrays = cache(shape=(1, 2, 700, 256))  # several pieces of inflation
    write_named("oracle/cache.safetensors", arrays)
    save("kv.npz", **{f"{role[0]}_{layer}": np.asfortranarray(array) for (layer, role), array in arrays.items()})
    assert_identical(cli("diff", "kv.npz", "oracle", "--json"), 6)


@pytest.mark.parametrize(
    ("members", "flags"),
    [
        (lambda whole: {"k": whole[:, 0], "v": whole[:, 1]}, []),
        (lambda whole: {"key_cache": whole[:, 0, 0], "value_cache": whole[:, 1, 0]}, []),
        (lambda whole: {"k": whole[:, 0, 0].swapaxes(1, 2), "v": whole[:, 1, 0].swapaxes(1, 2)}, []),
        (lambda whole: {"past_key_values": whole}, []),
        (lambda whole: {"kv_cache": whole.swapaxes(0, 1)}, []),
        (lambda whole: {f"kv{layer}": both for layer, both in enumerate(whole)}, []),
        (lambda whole: {"kv": whole[:, :, 0].transpose(3, 1, 0, 2, 4)}, ["--axes", "position,role,layer,head,dim"]),
    ],
)
def test_stacks_are_taken_apart(cli, members, flags):
    write_named("oracle/cache.safetensors", cache())
    np.savez("kv.npz", **members(stack(cache())))
    assert_identical(cli("diff", "kv.npz", "oracle", "--json", *flags), 6)


def test_a_headerless_stack(cli):
    write_named("oracle/cache.safetensors", cache())
    stack(cache()).tofile("kv.f32")
    assert_identical(cli("diff", "kv.f32", "oracle", "--json"), 6)
    stack(cache()).swapaxes(0, 1).tofile("kv.f32")
    assert_identical(cli("diff", "kv.f32", "oracle", "--json", "--axes", "role,layer,head,position,dim"), 6)


def test_a_stack_of_two_layers_and_two_roles_is_ambiguous(cli):
    np.savez("kv.npz", kv=stack(cache(), 2))
    assert_refused(cli("inspect", "kv.npz"), "kv.npz:kv", "--axes layer,role,batch")


def archive(name, method=zipfile.ZIP_DEFLATED):
    data = io.BytesIO()
    np.save(data, np.arange(9000, dtype=np.float32))
    with zipfile.ZipFile("kv.npz", "w", method) as zipped:
        zipped.writestr(name, data.getvalue())
    return Path("kv.npz")


@pytest.mark.parametrize("name", ["../k0.npy", "/k0.npy", "a\\..\\..\\k0.npy"])
def test_a_member_that_points_outside_is_refused(cli, name):
    assert_refused(cli("inspect", archive(name)), "kv.npz", "outside")


def test_damaged_archives(cli):
    assert_refused(cli("inspect", archive("k0.npy", zipfile.ZIP_BZIP2)), "deflate")
    data = archive("k0.npy").read_bytes()
    Path("kv.npz").write_bytes(data[:-30])
    assert_refused(cli("inspect", "kv.npz"), "kv.npz", "cut short")
    checksum = data.rindex(b"PK\1\2") + 16
    Path("kv.npz").write_bytes(data[:checksum] + b"none" + data[checksum + 4 :])
    assert_refused(cli("inspect", "kv.npz"), "kv.npz:k0", "damaged")


def test_an_archive_past_the_limit_is_refused_before_it_is_inflated(cli, monkeypatch):
    monkeypatch.setattr("cacheoracle.formats.archive.MOST_INFLATED_BYTES", 30_000)
    assert_refused(cli("inspect", archive("k0.npy")), "36,128", "30,000")


def test_a_stack_of_only_some_layers_needs_its_axes(cli):
    write_named("oracle/cache.safetensors", cache())
    np.savez("kv.npz", k=stack(cache())[:2, 0, 0])
    assert_refused(cli("diff", "kv.npz", "oracle"), "kv.npz:k", "--axes layer,head,position,dim")
    assert_identical(cli("diff", "kv.npz", "oracle", "--json", "--axes", "layer,head,position,dim"), 2)
