"""Two files that llama.cpp build 9222 wrote for tiny seeded models, and files laid out as other versions do it."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
from foreign_files import (
    ROLES,
    assert_identical,
    assert_refused,
    attention_section,
    cache,
    ggml_rows,
    recurrent_section,
    state_file,
    words,
    write_named,
)

from cacheoracle.align.load import load
from cacheoracle.align.options import ReadOptions
from cacheoracle.align.pairing import align
from cacheoracle.align.representation import alternatives
from cacheoracle.tensors.hints import Quantization

SAMPLES = Path(__file__).parent / "samples_llamacpp"
TOKENS = [11, 12, 13, 14, 15]


def section(arrays, layers, positions=range(5), **layout):
    def rows(role):
        return [arrays[layer, role][0].swapaxes(0, 1).reshape(5, -1)[list(positions)] for layer in layers]

    return attention_section(rows("keys"), rows("values"), positions, **layout)


@pytest.fixture
def arrays(cli):
    made = cache(4, dtype=np.float16)
    write_named("oracle/cache.safetensors", made)
    Path("oracle/tokens.json").write_text(json.dumps(TOKENS))
    return made


def diff(cli, data, *flags):
    Path("slot.bin").write_bytes(data)
    return cli("diff", "slot.bin", "oracle", "--json", *flags)


def worst(report):
    return max(entry.get("relative_error", 0) for entry in report["tensors"])


def test_a_rotated_q8_session(cli):
    arguments = "diff", SAMPLES / "llama-q8_0.session", SAMPLES / "llama-mlx.npz", "--json"
    report = cli(*arguments).json
    assert (report["compared"], worst(report) < 0.01) == (4, True)
    assert "side by side and Hadamard-rotated in blocks of 128" in " ".join(report["notes"])
    assert worst(cli(*arguments, "--rotation", "none").json) > 1


def test_each_alternative_is_what_its_flags_select(cli):
    paths = SAMPLES / "llama-q8_0.session", SAMPLES / "llama-mlx.npz"
    keys = align(*map(load, paths), ReadOptions()).pairs[0].native
    assert (keys.quantization, len(alternatives(keys))) == (Quantization(8, 32, "q8_0"), 8)
    for other in alternatives(keys)[::3]:
        report = cli("diff", *paths, "--json", *shlex.split(other.flag)).json
        assert report["tensors"][0]["raw"]["a"] == other.tensor.measured().raw != keys.measured().raw


def test_a_sliding_window_slot(cli):
    arguments = "diff", SAMPLES / "gemma3-slot.bin", SAMPLES / "gemma3-mlx.npz", "--json"
    assert_refused(cli(*arguments), "groups of 1 and 6", "--layer-map")
    report = cli(*arguments, "--layer-map", "5,0-4,6").json
    assert (report["compared"], worst(report) < 0.01) == (14, True)


@pytest.mark.parametrize(
    ("kind", "version", "layout"),
    [
        ("session", 9, {"transposed": True}),
        ("session", 10, {"extras": 3}),
        ("session", 11, {"rotations": (0, 0)}),
        ("sequence", 2, {"extras": 2, "streams": (4, 2)}),
        ("sequence", 3, {"positions": [3, 4, 0, 2, 1], "transposed": True}),
        ("sequence", 4, {"rotations": (0, 0), "extras": 3}),
    ],
)
def test_versions_and_layouts(cli, arrays, kind, version, layout):
    ran = diff(cli, state_file(kind, version, TOKENS, section(arrays, range(4), **layout)))
    assert_identical(ran, 8)
    assert ran.json["native"]["provenance"]["file"] == f"{kind} v{version}"


def test_an_older_session_with_its_outputs(cli, arrays):
    outputs = words(1, 4) + words(3, 0) + bytes(12) + words(0, 0)
    assert_identical(diff(cli, state_file("session", 9, TOKENS, outputs, section(arrays, range(4)))), 8)


def test_a_newer_server_wraps_the_tokens_and_appends_checkpoints(cli, arrays):
    sections = section(arrays, range(4), rotations=(0, 0)), b"SCKP" + words(1, 0)
    assert_identical(diff(cli, state_file("sequence", 4, [-1, 1, 6, *TOKENS, 16, 0], *sections)), 8)
    assert diff(cli, state_file("sequence", 4, [-1, 1, 5, 9, *TOKENS[1:], 0], *sections)).json["tokens"]["a"] == 9


def test_a_recorded_rotation_is_the_one_undone(cli, arrays):
    ran = diff(cli, state_file("sequence", 4, TOKENS, section(arrays, range(4), rotations=(0, 4))))
    assert ran.json["first"]["tensor"] == "layers.0.values"
    assert "values were read Hadamard-rotated in blocks of 4." in " ".join(ran.json["notes"])


@pytest.mark.parametrize(("kept", "status"), [([4, 2, 3], 0), ([3, 4], 1), ([1, 2, 3], 1)])
def test_a_sliding_window_needs_only_its_last_rows(cli, arrays, kept, status):
    Path("oracle/config.json").write_text('{"sliding_window": 3, "sliding_window_pattern": 2}')
    ran = diff(cli, state_file("sequence", 3, TOKENS, section(arrays, [1, 3]), section(arrays, [0, 2], kept)))
    assert (ran.status, ran.json["compared"]) == (status, 8)


def test_a_hybrid(cli, arrays):
    random = np.random.default_rng(1)
    window, state = (random.normal(size=shape).astype(np.float32) for shape in ((1, 3, 6), (1, 2, 4, 4)))
    kept = {(1, role): arrays[1, role] for role in ROLES}
    write_named("oracle/cache.safetensors", kept | {(0, "state.0"): window, (0, "state.1"): state})
    recurrent = recurrent_section([window.swapaxes(1, 2)], [state], 4, 2)
    assert_identical(diff(cli, state_file("sequence", 2, TOKENS, section(arrays, [1]), recurrent)), 4)


def test_latent_rows_are_split(cli):
    row = np.random.default_rng(2).normal(size=(5, 12)).astype(np.float16)
    write_named(
        "oracle/cache.safetensors", {(0, "keys"): row[None, None, :, :8], (0, "values"): row[None, None, :, 8:]}
    )
    assert_identical(diff(cli, state_file("sequence", 2, TOKENS, attention_section([row], [], range(5)))), 2)


def test_it_may_be_the_oracle_or_both_sides(cli, arrays):
    Path("a.bin").write_bytes(state_file("sequence", 2, TOKENS, section(arrays, range(4))))
    Path("b.session").write_bytes(state_file("session", 9, TOKENS, section(arrays, range(4), transposed=True)))
    assert_identical(cli("diff", "oracle", "a.bin", "--json"), 8)
    assert_identical(cli("diff", "a.bin", "b.session", "--json"), 8)


def test_refusals(cli, arrays):
    body = section(arrays, range(4))
    assert_refused(diff(cli, state_file("session", 12, TOKENS, body)), "slot.bin", "session file of version 12")
    assert_refused(diff(cli, state_file("sequence", 2, TOKENS, body)[:-3]), "slot.bin", "cut short")
    assert_refused(diff(cli, state_file("sequence", 2, TOKENS, body, b"tail")), "slot.bin")
    assert_refused(diff(cli, state_file("sequence", 2, TOKENS, words(1, 0))), "empty cache")
    assert_refused(diff(cli, state_file("session", 9, TOKENS, words(2), body[4:], body[4:])), "several streams")
    assert_refused(diff(cli, state_file("sequence", 2, TOKENS, section(arrays, [0], [0, 1, 3]))), "gap")
    unknown = body.replace(words(1, 48, 0), words(200, 48, 0))
    assert_refused(diff(cli, state_file("sequence", 2, TOKENS, unknown)), "ggml type 200")


def test_a_session_from_before_streams(cli):
    ran = cli("diff", SAMPLES / "llama-b5649.session", SAMPLES / "llama-mlx.npz", "--json")
    assert (ran.json["compared"], worst(ran.json) < 0.01) == (4, True)


def test_a_sequence_file_from_before_streams_names_no_sequence(cli, arrays):
    body = section(arrays, range(4))
    cells = b"".join(words(position, 0) for position in range(5))
    assert_identical(diff(cli, state_file("sequence", 2, TOKENS, words(5), cells, body[8 + 5 * 12 :])), 8)


def test_an_indexer_is_not_taken_for_sliding_attention(cli):
    random = np.random.default_rng(3)
    latents, indexed = (random.normal(size=(2, 5, width)).astype(np.float16) for width in (12, 16))
    parts = {"0.keys": latents[..., :8], "0.values": latents[..., 8:], "1.keys": indexed, "1.values": 0 * indexed}
    write_named(
        "oracle/cache.safetensors", {(n, part): rows[n][None, None] for part, rows in parts.items() for n in (0, 1)}
    )
    sections = (attention_section(list(rows), [], range(5)) for rows in (latents, indexed))
    assert_identical(diff(cli, state_file("sequence", 3, TOKENS, *sections)), 6)


def test_one_of_several_streams_is_picked(cli, arrays):
    other, own = section(cache(4, dtype=np.float16, seed=1), range(4)), section(arrays, range(4), streams=(2, 1))
    data = state_file("session", 9, [1, 2, 3], words(2), other[4:], own[8:])
    assert_refused(diff(cli, data), "sequences 0, 1", "--sequence")
    assert_refused(diff(cli, data, "--sequence", 2), "sequences 0, 1")
    assert_identical(diff(cli, data, "--sequence", 1), 8)
    assert diff(cli, data, "--sequence", 0).status == 1


def test_sequences_of_a_unified_cache_share_their_first_cells(cli, arrays):
    cells = [(0, [0, 3]), (1, [0, 3]), (2, [0]), (2, [3]), (3, [3]), (3, [0]), (4, [3])]
    rows = [arrays[layer, role][0].swapaxes(0, 1).reshape(5, -1) for role in ROLES for layer in range(4)]
    body = b"".join(ggml_rows(np.array([each[at] if 3 in ids else -each[at] for at, ids in cells])) for each in rows)
    head = words(1, len(cells)) + b"".join(words(at, len(ids), *ids) for at, ids in cells) + words(0, 4)
    assert_identical(diff(cli, state_file("session", 9, TOKENS, head, body), "--sequence", 3), 8)
    assert diff(cli, state_file("session", 9, TOKENS, head, body), "--sequence", 0).status == 1


def test_two_interleaved_sequences_that_llama_cpp_wrote(cli):
    arguments = "diff", SAMPLES / "llama-two-sequences.session", SAMPLES / "llama-mlx.npz", "--json", "--sequence"
    assert worst(cli(*arguments, 1).json) < 0.01 < 1 < worst(cli(*arguments, 0).json)
