"""Each writer is driven by a generated program, and what it wrote is held against NumPy's view of the same buffer."""

import json
import subprocess

import numpy as np
import pytest
from safetensors import deserialize

from cacheoracle.align.load import load
from cacheoracle.errors import CacheOracleError
from cacheoracle.tensors.dtypes import DTYPES
from cacheoracle.writers import WRITERS, install_writer

WARNINGS = ["-Wall", "-Wextra", "-Wpedantic", "-Wconversion", "-Werror", "-O1"]
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
COMPILERS = {
    "c": ["cc", "-std=c99", *WARNINGS, *SANITIZERS, "-x", "c"],
    "c++": ["c++", "-std=c++11", *WARNINGS, "-x", "c++"],
    "rust": ["rustc", "--edition=2021", "-Dwarnings", "--crate-name=driver"],
}
# Every pair of bytes, which covers both zeros and every NaN of the 16-bit floats.
BUFFER = np.arange(1 << 16, dtype="<u2").view(np.uint8)

C_PROGRAM = """#include "cacheoracle.h"
#include <stdbool.h>
#include <stdlib.h>
int main(int count, char **arguments) {
  uint16_t *buffer = (uint16_t *)malloc(2 << 16);
  const int32_t ids[] = {1, 20, 300};
  cacheoracle_writer w;
  for (int at = 0; at < 1 << 16; at++) buffer[at] = (uint16_t)at;
  cacheoracle_open(&w, arguments[count - 1]);
  cacheoracle_tokens(&w, ids, 3);
  switch (atoi(arguments[1])) {
%s
  }
  free(buffer);
  return cacheoracle_close(&w) ? (fputs(w.error, stderr), 1) : 0;
}
"""
RUST_PROGRAM = """mod cacheoracle;
use cacheoracle::{DType, Writer};
fn main() -> std::io::Result<()> {
    let arguments: Vec<String> = std::env::args().collect();
    let halves: Vec<u16> = (0..=u16::MAX).collect();
    let bytes: Vec<u8> = halves.iter().flat_map(|half| half.to_le_bytes()).collect();
    let mut w = Writer::create(&arguments[2])?;
    w.tokens(&[1, 20, 300]);
    match arguments[1].parse().unwrap() {
%s
        _ => {}
    }
    w.finish()
}
"""


def random_views():
    """Transposed, sliced, reversed and broadcast views of the buffer, in every dtype."""
    rng = np.random.default_rng(0)
    for number, dtype in enumerate(list(DTYPES.values()) * 4):
        shape = rng.integers(1, 7, rng.integers(1, 5))
        view = BUFFER.view(dtype.storage)[rng.integers(9000) :][: shape.prod()].reshape(shape)
        view = view[tuple(slice(None, None, rng.choice([1, 1, 2, -1])) for _ in shape)]
        view = view.transpose(rng.permutation(view.ndim))
        yield f"view{number}", dtype.code, np.broadcast_to(view, (2, *view.shape)) if number % 5 == 0 else view
    yield "all-patterns", "BF16", BUFFER.view("<u2").reshape(256, 256).T
    yield "scalar", "F32", BUFFER.view("<u4")[7:8].reshape(())
    yield "empty", "F16", BUFFER.view("<u2")[:0].reshape(2, 0, 3)


def strided(name, code, view):
    first = (view.ctypes.data - BUFFER.ctypes.data) // view.itemsize
    return "strided", name, code, view.shape, [step // view.itemsize for step in view.strides], first


VIEWS = list(random_views())
STAGE = ("stage", "cold-prefill")
KEYS = ("tensor", "layers.0.keys", "BF16", (1, 2, 128, 256))
SCRIPTS = {
    "views": [STAGE, *(strided(*view) for view in VIEWS)],
    "stages": [
        *(STAGE, KEYS, ("state", "layers.0.offset", 128), ("flag", "layers.0.rotated", "false")),
        *(("stage", "warm"), KEYS, ("state", "offset", -1), ("flag", "layers.0.rotated", "true")),
    ],
    "outside its buffer": [STAGE, KEYS, ("strided", "x", "BF16", (2, 2), (65535, 1), 0)],
    "reaches outside": [STAGE, ("strided", "x", "BF16", (3,), (-1,), 1)],
    "needs 8 bytes": [STAGE, ("tensor", "x", "F32", (2,))],
    "impossible": [STAGE, ("strided", "x", "U8", (1 << 40, 1 << 40), (0, 0), 0)],
    "is no name": [("stage", "../up")],
    "belongs to no stage": [KEYS],
    "started twice": [STAGE, KEYS, STAGE],
    "no stage was written": [],
}
REFUSALS = list(SCRIPTS)[2:]


def c_call(call, name, *rest):
    if call not in ("tensor", "strided"):
        values = "".join(f", {value}" for value in rest)
        return f'cacheoracle_{call}(&w, "{name}"{values});'
    code, shape, *layout = rest
    arrays = f"int64_t shape[] = {{{', '.join(map(str, [*shape, 0]))}}};"
    if layout:
        arrays += f" int64_t steps[] = {{{', '.join(map(str, [*layout[0], 0]))}}};"
    view = f"steps, {layout[1]}, " if layout else ""
    return f'{{ {arrays} cacheoracle_{call}(&w, "{name}", CACHEORACLE_{code}, {len(shape)}, shape, {view}buffer, 2 << 16); }}'  # noqa: E501


def rust_call(call, name, *rest):
    if call not in ("tensor", "strided"):
        return f'w.{call}("{name}"{"".join(f", {value}" for value in rest)})?;'
    code, shape, *layout = rest
    view = f"&{list(layout[0])}, {layout[1]}, " if layout else ""
    return f'w.{call}("{name}", DType::{code}, &{list(shape)}, {view}&{"halves" if code == "BF16" else "bytes"})?;'


@pytest.fixture(scope="module", params=COMPILERS)
def write(request, tmp_path_factory):
    folder, rust = tmp_path_factory.mktemp("driver"), request.param == "rust"
    install_writer("rust" if rust else "c", folder)
    program, branch, call = (
        (RUST_PROGRAM, "%d => { %s }", rust_call) if rust else (C_PROGRAM, "case %d: %s break;", c_call)
    )
    branches = (branch % (at, "\n".join(call(*step) for step in steps)) for at, steps in enumerate(SCRIPTS.values()))
    (folder / "source").write_text(program % "\n".join(branches))
    subprocess.run([*COMPILERS[request.param], "source", "-o", "driver"], cwd=folder, check=True)

    def run(script, out, prefix=()):
        command = [*prefix, folder / "driver", str(list(SCRIPTS).index(script)), out]
        return subprocess.run(command, capture_output=True, text=True, env={"ASAN_OPTIONS": "detect_leaks=0"})

    return run


@pytest.mark.native
def test_strided_views_keep_every_bit(write, tmp_path):
    assert write("views", tmp_path / "out").returncode == 0
    found = dict(deserialize((tmp_path / "out/cold-prefill.safetensors").read_bytes()))
    assert len(found) == len(VIEWS)
    for name, code, view in VIEWS:
        assert found[name] == {"dtype": code, "shape": list(view.shape), "data": view.tobytes()}, name


@pytest.mark.native
def test_stages_tokens_and_state_are_read_back(write, tmp_path):
    assert write("stages", tmp_path).returncode == 0
    state = {
        "cold-prefill": {"layers.0.offset": 128, "layers.0.rotated": False},
        "warm": {"offset": -1, "layers.0.rotated": True},
    }
    assert json.loads((tmp_path / "state.json").read_text()) == state
    dump = load(tmp_path)
    assert (dump.tokens, dump.stages, dump.state) == ([1, 20, 300], ["cold-prefill", "warm"], state)
    assert dump.tensor("layers.0.keys", "warm").bits().tobytes() == BUFFER.tobytes()


@pytest.mark.native
@pytest.mark.parametrize("message", REFUSALS)
def test_a_misuse_is_named_and_leaves_nothing(write, tmp_path, message):
    ran = write(message, tmp_path)
    assert (ran.returncode, list(tmp_path.iterdir())) == (1, [])
    assert message in ran.stderr


@pytest.mark.native
def test_a_full_disk_leaves_the_earlier_dump(write, tmp_path):
    write("stages", tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    ran = write("views", tmp_path, ["/bin/sh", "-c", 'trap "" XFSZ; ulimit -f 520; exec "$@"', "sh"])
    assert ran.returncode == 1
    assert "too large" in ran.stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.native
def test_an_oracle_is_never_written_over(write, tmp_path):
    (tmp_path / "manifest.json").write_text("{}")
    assert "holds an oracle" in write("stages", tmp_path).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["manifest.json"]


@pytest.mark.parametrize("language", WRITERS)
def test_installing_never_replaces_an_edited_writer(language, tmp_path):
    path = install_writer(language, tmp_path)
    assert install_writer(language, tmp_path) == path
    path.write_text("mine")
    with pytest.raises(CacheOracleError, match="Move it away"):
        install_writer(language, tmp_path)
    assert path.read_text() == "mine"
