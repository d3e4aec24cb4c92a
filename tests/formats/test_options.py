from pathlib import Path

import pytest
from foreign_files import assert_identical, assert_refused, cache, changed, write_bare, write_named

from cacheoracle.align.load import load
from cacheoracle.align.options import parse_options
from cacheoracle.errors import CacheOracleError
from cacheoracle.formats.dump.files import write_dump


@pytest.mark.parametrize(
    ("key", "spellings", "expected"),
    [
        ("shape", ["1,2,46,256", "[1, 2, 46, 256]", "1x2x46x256", "(1, 2, 46, 256)", [1, 2, 46, 256]], (1, 2, 46, 256)),
        ("shape", ["2,?,8", [2, -1, 8]], (2, -1, 8)),
        ("axes", ["position,head,dim", "Seq, Heads, head_dim", ["p", "h", "d"]], ("position", "head", "dim")),
        ("positions", ["8:40", "8..40", [8, 40]], (8, 40)),
        ("positions", ["8:", (8, None)], (8, None)),
        ("ignore", ["*.tmp", ["*.tmp"]], ("*.tmp",)),
        ("rotation", ["keys=hadamard:64", {"keys": "hadamard:64"}], {"keys": 64}),
    ],
)
def test_spellings_of_a_value(key, spellings, expected):
    assert [getattr(parse_options({key: each}), key) for each in spellings] == [expected] * len(spellings)


@pytest.mark.parametrize(
    "spelling", ["0=3,1=4,2=5", "0-2=3-5", "3,4,5", "3-5", "+3", [3, 4, 5], {"0-1": "3-4", "2": 5}]
)
def test_layer_maps(spelling):
    assert list(map(parse_options({"layer-map": spelling}).layer_map, range(3))) == [3, 4, 5]


@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("shape", ["", "1,a", "0,2", "?,?", [1.5], [True], "1," * 17]),
        ("dtype", ["float", 16]),
        ("axes", ["head,head,dim", "x,y", "head,dim"]),
        ("skip", ["-1", True, "1k"]),
        ("stage", ["", 3]),
        ("ignore", [[1], ""]),
        ("pattern", ["k{layer}", "{layers}{role}", "{layer}{layer}{role}", "a={layer}", "*" * 9 + "=x"]),
        ("positions", ["5", "5:5", "9:2", "-1:4", "0-40", 5, [1, 2, 3]]),
        ("layer_map", ["0=1,0=2", "0=2,1=2", "0-2=1", "0=1,2", "a", 1, True, [], "0-999999"]),
        ("rope_layout", ["neox", "paired:3", "paired:8:4", "same:4"]),
        ("rotation", ["hadamard:48", "none:64", "queries=none", True]),
    ],
)
def test_bad_values_are_refused_by_name(key, values):
    for value in values:
        with pytest.raises(CacheOracleError, match=f"the pin: {key} is"):
            parse_options({key: value}, "the pin")


def test_the_pin_describes_the_native_and_flags_override_it(cli, monkeypatch):
    write_named("deep/oracle/cache.safetensors", cache())
    write_bare(changed(cache(), lambda array: array.swapaxes(1, 2)), "deep/native/{r}{layer}.bin", b"head")
    Path("cacheoracle.toml").write_text('[native]\ndtype = "float32"\nskip = 4\naxes = ["position", "head", "dim"]\n')
    monkeypatch.chdir("deep")
    ran = cli("diff", "native", "oracle", "--json")
    assert_identical(ran, 6)
    assert "cacheoracle.toml: dtype float32; skip 4" in ran.json["notes"][0]
    assert cli("diff", "native", "oracle", "--axes", "head,position,dim").status == 1


def test_the_pin_is_not_applied_to_a_dump_of_the_reference(cli):
    write_named("cache.safetensors", cache())
    dump = load(Path("cache.safetensors"))
    dump.kind = "model"
    write_dump(dump, Path("oracle"))
    Path("cacheoracle.toml").write_text('[native]\nlayer-map = "0=1,1=0"\n')
    write_dump(dump, Path("again"))
    assert_identical(cli("diff", "again", "oracle", "--json"), 6)
    assert cli("diff", "cache.safetensors", "oracle").status == 1


def test_a_misspelled_key_in_the_pin_is_refused(cli):
    write_named("cache.safetensors", cache())
    Path("cacheoracle.toml").write_text('[native]\naxis = "position,head,dim"\n')
    assert_refused(cli("inspect", "cache.safetensors"), "cacheoracle.toml", "axis", "axes?")
