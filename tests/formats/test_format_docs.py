"""The pages on formats hold true."""

import json
import re
from pathlib import Path

import numpy as np
from blake3 import blake3
from foreign_files import assert_identical, cache, write_bare, write_named

from cacheoracle.align.options import OPTION_NAMES

DOCS = Path(__file__).parents[2] / "docs"


def block(page, language):
    return re.search(f"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)[1]


def test_the_writer_in_the_docs_makes_a_valid_dump(cli):
    exec(block("dump-format.md", "python"), {})
    assert cli("verify", "native").status == 0
    np.arange(48, dtype=np.float16).tofile("key0.f16")
    assert_identical(cli("diff", "key0.f16", "native", "--json"), 1)


def test_the_value_hash_is_as_described(cli):
    np.array([0x8000, 0xFFC1, 0x3F80], "<u2").tofile("probe.bf16")
    expected = blake3(np.array([0, 0x7FC00000, 0x3F800000], "<u4").tobytes()).hexdigest()
    assert json.loads(cli("inspect", "probe.bf16", "--json").out)["tensors"][0]["value"] == expected


def test_the_native_table_in_the_docs_works(cli):
    Path("cacheoracle.toml").write_text(block("formats.md", "toml"))
    halves = {key: (array.view("<u4") >> 16).astype("<u2") for key, array in cache().items()}
    write_named(
        "oracle/cache.safetensors", {key: (bits.astype("<u4") << 16).view("<f4") for key, bits in halves.items()}
    )
    stored = {(layer + 1, role): bits.swapaxes(1, 2) for (layer, role), bits in halves.items()}
    write_bare(stored, "native/buf{layer}x{r}.bin", bytes(16))
    assert_identical(cli("diff", "native", "oracle", "--json"), 6)


def test_every_option_is_documented():
    page = (DOCS / "formats.md").read_text()
    assert [name for name in OPTION_NAMES if f"`--{name.replace('_', '-')}" not in page] == []
