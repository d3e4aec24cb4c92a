"""Every reader streams, and imports only what its file needs."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from foreign_files import attention_section, cache, state_file, write_bare, write_named

from cacheoracle.align.load import load
from cacheoracle.judge.verdict import judge

SHAPE = (1, 4, 1 << 16, 64)  # 32 MiB in float16


def write_slot(path, array):
    rows = [array[0].swapaxes(0, 1).reshape(SHAPE[2], -1)]
    path.write_bytes(state_file("sequence", 2, [], attention_section(rows, [], range(SHAPE[2]))))


WRITERS = {
    "k0.npy": lambda path, array: np.save(path, np.asfortranarray(array)),
    "k0.f16": lambda path, array: array.tofile(path),
    "kv.npz": lambda path, array: np.savez_compressed(path, k=array.swapaxes(1, 2).copy()[None]),
    "slot.bin": write_slot,
}


@pytest.mark.parametrize("name", WRITERS)
def test_no_tensor_is_held_whole(tmp_path, name):
    array = np.zeros(SHAPE, np.float16)
    array[0, :, ::1000, 3] = np.arange(4 * 66).reshape(4, 66)
    write_named(tmp_path / "oracle.safetensors", {(0, "keys"): array})
    WRITERS[name](tmp_path / name, array)
    tracemalloc.start()
    try:
        assert judge(load(tmp_path / name), load(tmp_path / "oracle.safetensors")).verdict == "identical"
        assert tracemalloc.get_traced_memory()[1] < array.nbytes
    finally:
        tracemalloc.stop()


def test_a_small_diff_imports_no_other_reader(tmp_path):
    for side in "ab":
        write_bare(cache(1), str(tmp_path / side / "{r}{layer}.f32"))
    script = "import sys, cacheoracle.cli as cli; assert cli.execute(['diff', 'a', 'b']) == 0; print(*sys.modules)"
    ran = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    readers = {f"cacheoracle.formats.{name}" for name in ("archive", "llamacpp", "mlx_lm", "torch.reader")}
    assert not {"gguf", "mlx", "ml_dtypes", *readers} & set(ran.stdout.split())
