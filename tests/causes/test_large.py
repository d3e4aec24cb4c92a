"""Tensors that are sampled. What is read is counted, not timed."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from causes_cases import cache, copied, diff, dump, named, noisy

from cacheoracle.causes import explain as explaining
from cacheoracle.causes import pair
from cacheoracle.causes.findings import DiffInputs
from cacheoracle.tensors.views import Mapped


@pytest.fixture(scope="module")
def oracle():
    return cache(2, (1, 2, 8000, 64))


@pytest.fixture(scope="module")
def honest(oracle):
    return noisy(oracle)


@pytest.fixture(autouse=True)
def small_budget(monkeypatch):
    monkeypatch.setattr(explaining, "SAMPLED_ELEMENTS", 1 << 17)


def explained_again(native, oracle):
    """The causes, the elements of the native that explaining read, and the most memory that it took."""
    read = []

    def counting(bits):
        read.append(bits.size)
        return bits

    ours = dump(native)
    ours.tensors = [replace(each, source=Mapped(each.source, counting, each.dtype)) for each in ours.tensors]
    result = diff(ours, oracle)
    read.clear()
    tracemalloc.start()
    inputs = DiffInputs(result.native, result.oracle, [each.comparison for each in result.outcomes], None, [])
    causes = explaining.explain(inputs).causes
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return causes, sum(read), peak


def test_a_signed_zero_is_explained_without_reading(oracle):
    native, theirs = copied(oracle), copied(oracle)
    native["layers.1.keys"][0, 1, 5000, 2], theirs["layers.1.keys"][0, 1, 5000, 2] = -0.0, 0.0
    causes, read, _ = explained_again(native, theirs)
    assert (causes[0].id, causes[0].proof, read) == ("signed-zero", "exact", 0)


def test_noise_is_judged_on_a_sample_and_says_so(oracle, honest):
    (cause,), read, peak = explained_again(honest, oracle)
    assert (cause.id, cause.details["sampled_tensors"]) == ("rounding-noise", 4)
    assert read < oracle["layers.0.keys"].size
    assert peak < 8 << 20


@pytest.mark.parametrize(("where", "name"), [(np.s_[0, 1, 3777, 9], "unknown"), (np.s_[:, :, 3777], "isolated-rows")])
def test_a_defect_outside_the_sample_is_found(oracle, honest, where, name):
    native = copied(honest)
    for role in ("keys", "values"):
        native[f"layers.1.{role}"][where] += 0.5
    (cause,) = diff(native, oracle).causes
    assert (cause.id, "3777" in cause.summary) == (name, True)


def test_a_boundary_between_sampled_rows_is_placed_exactly(oracle, honest):
    native = copied(honest)
    for name, other in noisy({name: oracle[name] for name in list(oracle)[2:]}, 0.1).items():
        native[name][:, :, 4099:] = other[:, :, 4099:]
    (cause,) = diff(native, oracle).causes
    assert (cause.id, cause.params) == ("boundary", {"position": 4099})


def test_exact_needs_every_bit_and_not_only_the_sample(oracle):
    native = {name: x[:, ::-1].copy() for name, x in oracle.items()}
    assert named(diff(native, oracle)) == [("head-order", "exact")]
    native["layers.1.values"].view(np.uint16)[0, 1, 3777, 9] ^= 1
    assert named(diff(native, oracle)) == [("head-order", "fit")]


def test_missing_rows_are_not_called_noise_where_rows_are_too_wide_to_follow(monkeypatch):
    monkeypatch.setattr(pair, "WIDEST_ROW", 16)
    oracle = cache(2, (1, 2, 20, 64))
    native = noisy(oracle)
    native["layers.1.values"] = native["layers.1.values"][:, :, :19].copy()
    result = diff(native, oracle)
    assert [(cause.id, cause.tensor) for cause in result.causes] == [("unknown", "layers.1.values")]
    assert result.exit_status == 1
