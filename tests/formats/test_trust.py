"""Health and provenance: what is reported although both sides agree, and which dumps are not believed."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from foreign_files import assert_identical, assert_refused, cache, write_bare, write_named

from cacheoracle.align.load import load
from cacheoracle.formats.dump.files import write_dump
from cacheoracle.tensors.dump import Dump, Tensor


def write_own(path, arrays, stages=("cold",), kind="model"):
    tensors = [Tensor.of(f"layers.{layer}.{role}", array) for (layer, role), array in arrays.items()]
    write_dump(Dump("", [replace(tensor, stage=stage) for stage in stages for tensor in tensors], kind), Path(path))


@pytest.mark.parametrize("oracle", ["oracle", "oracle/manifest.json"])
def test_ill_health_is_reported_although_the_sides_agree(cli, oracle):
    arrays = cache(4)
    arrays[0, "keys"][0, 0, 0, :2] = np.nan
    arrays[0, "values"][0, 1, 1, 1] = -np.inf
    arrays[1, "keys"][:] = 0
    arrays[3, "values"] = arrays[2, "values"]
    write_own("oracle", arrays)
    write_bare(arrays)
    ran = cli("diff", "native", oracle, "--json")
    assert_identical(ran, 8)
    assert [(each["kind"], each["side"], each["tensor"], each["count"]) for each in ran.json["health"]] == [
        ("nan", "both", "layers.0.keys", 2),
        ("infinity", "both", "layers.0.values", 1),
        ("all-zero", "both", "layers.1.keys", 0),
        ("duplicate", "both", "layers.3.values", 0),
    ]
    assert "NaN" in cli("diff", "native", oracle).out


def test_a_healthy_dump_raises_no_concern(cli):
    write_own("oracle", cache())
    write_own("native", cache())
    assert cli("diff", "native", "oracle", "--json").json["health"] == []


@pytest.mark.parametrize("with_manifest", [True, False])
def test_a_patchwork_of_runs_is_refused(cli, with_manifest):
    for path in ("first", "second"):
        write_own(path, cache(), ("cold", "warm"))
    shutil.copy("second/warm.safetensors", "first")
    if not with_manifest:
        Path("first/manifest.json").unlink()
    assert_refused(cli("diff", "first", "second"), "warm.safetensors", "patchwork")


@pytest.mark.parametrize("path", ["damaged", "damaged/cold.safetensors"])
def test_bytes_that_do_not_match_the_manifest_are_refused(cli, path):
    write_own("damaged", cache())
    file = Path("damaged/cold.safetensors")
    file.write_bytes(file.read_bytes()[:-4] + b"oops")
    shutil.copy(file, "same.safetensors")
    assert_refused(cli("diff", path, "same.safetensors"), "manifest records")
    assert_refused(cli("diff", "same.safetensors", path), "manifest records")


def test_manifests_alone_compare_by_hash(cli):
    arrays = cache()
    write_own("a", arrays)
    write_own("b", arrays)
    arrays[1, "values"][0, 0, 0, 0] += 1
    write_own("c", arrays)
    for file in Path().glob("?/*.safetensors"):
        file.unlink()
    assert_identical(cli("diff", "a", "b/manifest.json", "--json"), 6)
    ran = cli("diff", "a", "c", "--json")
    assert (ran.status, ran.json["first"]["tensor"], ran.json["first"]["index"]) == (1, "layers.1.values", None)


def test_a_reordered_native_compares_with_a_hash(cli):
    write_own("oracle", cache())
    write_named("native.safetensors", {key: array[0].swapaxes(0, 1) for key, array in cache().items()})
    assert_identical(cli("diff", "native.safetensors", "oracle/manifest.json", "--json"), 6)


def test_a_probe_stays_marked_without_its_manifest(cli):
    write_own("probe", cache(), kind="probe")
    Path("probe/manifest.json").unlink()
    assert cli("inspect", "probe", "--json").json["kind"] == "probe"


def test_a_dump_inside_a_folder_is_not_read_without_its_manifest(cli):
    write_own("runs/first", cache())
    assert_refused(cli("inspect", "runs"), "runs/first")


def test_a_manifest_may_not_name_a_file_outside_its_folder(cli):
    write_own("oracle", cache())
    Path("oracle/cold.safetensors").rename("cold.safetensors")
    manifest = json.loads(Path("oracle/manifest.json").read_text())
    manifest["stages"][0]["file"] = "../cold.safetensors"
    Path("oracle/manifest.json").write_text(json.dumps(manifest))
    assert_refused(cli("inspect", "oracle"), "outside")


def test_the_details_of_a_manifest_do_not_steer_the_reading(cli):
    details = {"stack": 5, "section": 0, "spelling": [], "shapeless": True}
    write_dump(Dump("", [Tensor.of("layers.0.keys", cache()[0, "keys"])]), Path("native"))
    manifest = json.loads(Path("native/manifest.json").read_text())
    manifest["stages"][0]["tensors"][0]["details"] = details
    Path("native/manifest.json").write_text(json.dumps(manifest))
    write_own("oracle", cache())
    assert_identical(cli("diff", "native", "oracle", "--json"), 1)


@pytest.mark.parametrize("name", ["{r}{layer}.f32", "out/{role}{layer}", "cache_{r}_l{layer}.bin"])
@pytest.mark.parametrize("whole", [False, True])
def test_an_engines_files_beside_a_leftover_manifest_do_not_pass_unread(cli, name, whole):
    for side in ("native", "oracle"):
        write_own(side, cache())
    for file in [] if whole else Path("native").glob("*.safetensors"):
        file.unlink()
    Path("native/engine.log").write_text("done")
    assert cli("diff", "native", "oracle").status == 0
    write_bare(cache(seed=1), f"native/{name}")
    assert_refused(cli("diff", "native", "oracle"), "manifest.json", "unread")
    assert_refused(cli("diff", "oracle", "native"), "manifest.json", "unread")


def test_an_export_that_an_engine_wrote_over_does_not_pass_unread(cli):
    write_own("oracle", cache())
    write_dump(load(Path("oracle")), Path("native"), exports=["f32"])
    assert cli("diff", "native", "oracle").status == 0
    export = min(Path("native/f32").iterdir())
    export.write_bytes(bytes(export.stat().st_size))
    assert_refused(cli("diff", "native", "oracle"), export.name, "unread")


def test_one_dump_as_both_sides_is_no_pass(cli):
    write_own("oracle", cache())
    write_bare(cache())
    Path("link").symlink_to("native")
    for sides in [("oracle", "oracle/../oracle"), ("native", "link"), ("native/keys0.f32", "link/keys0.f32")]:
        assert_refused(cli("diff", *sides), "same files")
    assert "same dump" in " ".join(cli("diff", "oracle", "oracle/manifest.json", "--json").json["notes"])
    assert cli("diff", "native", "native", "--layer-map", "0=1,1=0,2=2").status == 1


@pytest.mark.parametrize("name", ["*.safetensors", "manifest.json", "k0.npy", "k0.f16", "cache.pt", "kv.npz"])
def test_a_git_lfs_pointer_is_named(cli, name):
    write_own("oracle", cache())
    write_own("native", cache())
    listed = next(Path("native").glob(name), None)
    (listed or Path(name)).write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1234\n")
    assert_refused(cli("diff", "native" if listed else name, "oracle"), "Git LFS pointer", "git lfs pull")
