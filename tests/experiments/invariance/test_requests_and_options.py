import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cacheoracle.errors import CacheOracleError
from cacheoracle.experiments.invariance.pack.requests import from_prompt, read_requests
from cacheoracle.experiments.invariance.results import Check, Experiment, Invariance
from cacheoracle.experiments.invariance.rows import in_common_windows
from cacheoracle.experiments.invariance.tokens import changed, long_enough
from cacheoracle.tensors.dump import Dump, Tensor
from cacheoracle.tensors.positions import Positions

PROMPTS = st.lists(st.integers(0, 9), min_size=1, max_size=20)


@given(PROMPTS)
def test_changed_tokens_differ_at_every_position(prompt):
    variants = [changed(prompt, prompt, shift) for shift in (0, 1, 2)]
    assert variants[0] == prompt
    assert all(len(set(column)) == 3 for column in zip(*variants, strict=True))


@given(PROMPTS)
def test_requests_differ_in_length_and_content(prompt):
    requests = from_prompt(long_enough(prompt))
    assert requests[0][: len(prompt)] == prompt
    assert len({len(request) for request in requests}) == len({request[0] for request in requests}) == 3


@pytest.mark.parametrize(
    "text",
    [
        '[[1, 2, 3], "Hi"]',
        '\ufeff[1, 2, 3]\r\n\r\n"Hi"\r\n',
        '{"tokens": [1, 2, 3]}\n{"prompt": "Hi"}',
        '{"requests": [{"tokens": [1, 2, 3]}, "Hi"]}',
    ],
)
def test_forms_of_a_requests_file(tmp_path, text):
    (tmp_path / "requests").write_bytes(text.encode())
    assert read_requests(tmp_path / "requests") == [[1, 2, 3], "Hi"]


@pytest.mark.parametrize(
    "text", ["", "[[1, 2]]", "[1, 2, 3]", "[[1], []]", "[[1], [-2]]", "[[1], [true]]", '["1,2", "3,4"]', "a\nb"]
)
def test_what_is_no_requests_file(tmp_path, text):
    (tmp_path / "requests").write_text(text)
    with pytest.raises(CacheOracleError, match="requests"):
        read_requests(tmp_path / "requests")


@pytest.mark.cpu
def test_requests_from_a_file_are_the_ones_batched(invariance):
    Path("requests.json").write_text('[[9], [1, 2, 3], "Hi"]')
    ran = invariance("pack", "--requests", "requests.json", "--no-chat-template", "--json")
    assert (ran.status, ran.json["experiments"][0]["facts"]["lengths"]) == (0, [1, 3, 2])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["pak"], "'pak' is not an experiment"),
        (["--drafts", 1], "at least 2"),
        (["chunk", "--engine", "engine {batches}"], "pack alone"),
        (["--engine", "engine", "--tokens", "1,2"], "no {batches}"),
        (["--engine", "engine {batches}"], "needs token ids"),
        (["chunk", "--model", "./absent"], "absent"),
    ],
)
def test_bad_usage(cli, arguments, words):
    ran = cli("invariance", *arguments)
    assert (ran.status, ran.out) == (2, "")
    assert words in ran.err


def test_a_token_outside_the_vocabulary_is_one_error(invariance):
    ran = invariance("chunk", "decode", tokens="1,2,128")
    assert (ran.status, ran.out) == (2, "")
    assert "128 is outside" in ran.err


@pytest.mark.cpu
def test_a_named_experiment_that_does_not_apply_is_no_pass(invariance):
    ran = invariance("pack", "decode", "--kv-bits", 8, "--kv-group-size", 32)
    assert ran.status == 2
    assert "pack does not apply" in ran.out
    assert "cannot merge a QuantizedKVCache" in ran.out


def test_only_an_experiment_that_was_not_named_is_excused():
    sound = Experiment("chunk", "", [Check("equal", True, compared=2)], completed=True)
    unfit = Experiment("pack", "", applicable=False)
    assert Invariance([unfit, sound], named=False).exit_status == 0
    assert Invariance([unfit, sound], named=True).exit_status == 2
    assert Invariance([unfit], named=False).exit_status == 2


def test_an_experiment_that_compared_nothing_has_not_passed():
    assert not Experiment("pack", "", [Check("finite", True)], completed=True).passed


def ring(positions):
    """A ring of 4 rows that keeps position 0, after 10 tokens. Each row holds its position."""
    placed = Positions.starting_at(positions[1], keep=1)
    keys = Tensor.of("layers.0.keys", np.array(positions, np.float32).reshape(1, 1, -1, 1), positions=placed)
    return Dump(
        "", [keys], state={None: {"layers.0.max_size": 4, "layers.0.keep": 1, "layers.0.cursor": len(positions)}}
    )


@pytest.mark.parametrize(
    ("other", "left"), [([0, 6, 7, 8, 9], [0, 6, 7, 8, 9]), ([0, 7, 8, 9], [0, 7, 8, 9]), ([0, 8, 9], [0, 7, 8, 9])]
)
def test_a_rings_surplus_is_cut_but_never_its_window(other, left):
    (cut,) = in_common_windows(ring([0, 4, 5, 6, 7, 8, 9]), ring(other))[0].tensors
    assert cut.values().ravel().tolist() == [cut.positions.of(row) for row in range(len(left))] == left


def test_judging_dumps_needs_no_mlx():
    modules = "cacheoracle.cli.invariance, cacheoracle.report.invariance, cacheoracle.experiments.invariance.pack"
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert 'mlx' not in sys.modules"], check=True)
