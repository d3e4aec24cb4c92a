"""The contract's verdicts."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cacheoracle.errors import CacheOracleError
from cacheoracle.judge.criteria import make_criteria
from cacheoracle.judge.result import Criteria
from cacheoracle.judge.verdict import judge
from cacheoracle.tensors.bits import is_nan, widen
from cacheoracle.tensors.dtypes import BFLOAT16, DTYPES, FLOAT32, holds
from cacheoracle.tensors.dump import Dump, Tensor, Witness

KEYS = "layers.35.keys"
NEGATIVE_ZERO, ZERO, ONE = 0x8000, 0x0000, 0x3F80


def dump_of(*tensors, **fields):
    return Dump("dump", list(tensors), **fields)


def keys(pattern=ONE, before=None, rows=3, name=KEYS, **fields):
    """bfloat16 keys with `pattern` at [0, 1, 0, 2], where a deep snapshot found `before`."""
    bits = (0x4000 + np.arange(rows * 8, dtype="<u2")).reshape(1, rows, 2, 4).swapaxes(1, 2).copy()
    earlier = bits.copy()
    bits[0, 1, 0, 2], earlier[0, 1, 0, 2] = pattern, before or 0
    witness = None if before is None else Witness.between("deep", earlier, bits)
    return Tensor.of(name, bits, BFLOAT16, witness=witness, **fields)


def hash_only(tensor):
    return replace(tensor.measured(), source=None)


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)
@given(data=st.data())
def test_any_flipped_bit_is_found_at_its_coordinate_and_never_passes_as_measurement(dtype, data):
    shape = tuple(data.draw(st.lists(st.integers(1, 5), min_size=4, max_size=4)))
    random = np.random.default_rng(data.draw(st.integers(0, 99)))
    computed = random.integers(0, 256, (*shape, dtype.size), np.uint8).view(dtype.storage).reshape(shape)
    computed[random.random(shape) < 0.3] = data.draw(st.sampled_from([0, dtype.sign_bit]))
    stored = computed.copy()
    if dtype.is_float:  # as `x + zeros` does
        stored[computed == dtype.sign_bit] = 0
        stored[is_nan(computed, dtype)] = dtype.sign_bit - 1
    oracle = Tensor.of(KEYS, stored, dtype, witness=Witness.between("deep", computed, stored))
    exported = FLOAT32 if holds(FLOAT32, dtype) and data.draw(st.booleans()) else dtype
    native = widen(computed, dtype, exported).copy()
    index = tuple(data.draw(st.integers(0, size - 1)) for size in shape)
    original = int(native[index])
    native[index] = flipped = original ^ 1 << data.draw(st.integers(0, 8 * exported.size - 1))

    result = judge(dump_of(Tensor.of(KEYS, native, exported)), dump_of(oracle), Criteria(explain=False))

    assert (result.verdict, result.exit_status, result.differing) == ("different", 1, 1)
    assert [(each.index, each.a, each.b) for each in result.first.elements] == [(index, flipped, original)]


@pytest.mark.parametrize("as_hash", [False, True])
@pytest.mark.parametrize(
    ("native", "stored", "before", "verdict"),
    [
        (ONE, ONE, ONE, "identical"),
        (NEGATIVE_ZERO, ZERO, NEGATIVE_ZERO, "measurement"),
        (ZERO, ZERO, NEGATIVE_ZERO, "different"),  # the snapshot hid it
        (ONE, ZERO, NEGATIVE_ZERO, "different"),
        (NEGATIVE_ZERO, ZERO, None, "different"),  # it looks like a clone, but nothing witnessed it
    ],
)
def test_the_witness_decides(native, stored, before, verdict, as_hash):
    oracle = keys(stored, before)
    assert judge(dump_of(keys(native)), dump_of(hash_only(oracle) if as_hash else oracle)).verdict == verdict


def test_an_engine_that_clones_a_group_is_judged_as_stored():
    sides = dump_of(keys(ZERO)), dump_of(keys(ZERO, NEGATIVE_ZERO))
    assert judge(*sides, make_criteria(native_policy=["trunk=deep"])).verdict == "identical"
    assert judge(*sides, make_criteria(native_policy=["mtp=deep"])).verdict == "different"


def test_a_real_difference_outranks_an_earlier_measurement():
    later = "layers.36.keys"
    native = dump_of(keys(NEGATIVE_ZERO), keys(ONE + 1, name=later))
    result = judge(native, dump_of(keys(ZERO, NEGATIVE_ZERO), keys(name=later)))
    assert (result.verdict, result.first.pair.name) == ("different", later)


def test_a_forged_witness_is_refused():
    oracle = keys(ZERO, NEGATIVE_ZERO)
    forged = replace(oracle, witness=replace(oracle.witness, before=np.array([ONE], "<u2")))
    with pytest.raises(CacheOracleError, match="changed or damaged"):
        judge(dump_of(keys(ONE)), dump_of(forged))


def test_a_float32_export_is_narrowed_without_loss_to_meet_a_hash():
    oracle, export = dump_of(hash_only(keys())), widen(keys().bits(), BFLOAT16, FLOAT32)
    assert judge(dump_of(Tensor.of(KEYS, export, FLOAT32)), oracle).verdict == "identical"
    result = judge(dump_of(Tensor.of(KEYS, export | 1, FLOAT32)), oracle, make_criteria(atol=1, tolerance="noise"))
    assert (result.verdict, result.first.elements) == ("different", [])


def test_equal_arrays_do_not_excuse_other_tokens_state_or_lengths():
    oracle = dump_of(keys(), tokens=[1, 2, 3], state={None: {"layers.35.offset": 3}})
    lenient = make_criteria(atol=1e9, tolerance="noise")
    assert judge(dump_of(keys(), tokens=[1, 2, 3], state={None: {"offset": 3}}), oracle).verdict == "identical"
    for native in (
        dump_of(keys(), tokens=[1, 5, 3]),
        dump_of(keys(), state={None: {"layers.35.offset": 4}}),
        dump_of(keys(rows=2)),
    ):
        assert judge(native, oracle, lenient).verdict == "different"


def test_a_missing_tensor_fails_only_when_all_are_asked_for():
    sides = dump_of(keys()), dump_of(keys(), keys(name="layers.35.values"))
    assert judge(*sides).verdict == "identical"
    assert judge(*sides, make_criteria(complete=True)).verdict == "different"


def test_the_first_difference_is_by_stage_then_layer_then_keys():
    places = [("cold", "layers.0.keys"), *(("verify", f"layers.{name}") for name in ("10.keys", "9.values", "9.keys"))]
    a, b = (dump_of(*(keys(bits, name=name, stage=stage) for stage, name in places)) for bits in (ONE, ONE + 1))
    assert judge(a, b).first.pair.label == "verify layers.9.keys"


@pytest.mark.parametrize(
    ("native", "oracle", "message"),
    [
        ([keys(), keys(name="layers.1.keys")], [keys()], "no counterpart"),
        ([keys(stage="warm")], [keys(stage="cold-prefill")], "cacheoracle run"),
        ([keys()], [keys(stage="cold"), keys(stage="warm")], "--stage"),
        ([Tensor.of("x", np.zeros(0))], [Tensor.of("x", np.zeros(0))], "nothing to judge"),
        ([Tensor.of("1.x", np.ones(1))], [Tensor.of("2.x", np.ones(1))], "no counterpart"),
        ([], [keys()], "nothing to judge"),
    ],
)
def test_what_cannot_be_judged_is_an_error(native, oracle, message):
    with pytest.raises(CacheOracleError, match=message):
        judge(dump_of(*native), dump_of(*oracle))


def test_numbered_probes_pair_with_plain_names():
    numbered, plain = dump_of(Tensor.of("01.fwd.norm", np.ones(2))), dump_of(Tensor.of("fwd.norm", np.ones(2)))
    assert judge(numbered, plain).compared == judge(plain, numbered).compared == 1


def test_scalars_and_empty_tensors_are_judged_beside_others():
    def side(loss, rows):
        return dump_of(Tensor.of("loss", np.array(loss)), Tensor.of(KEYS, np.ones((1, 2, rows, 4), np.float32)))

    assert judge(side(1.0, 0), side(1.0, 0)).verdict == "identical"
    assert judge(side(2.0, 0), side(1.0, 0)).first.elements[0].index == ()
    assert judge(side(1.0, 0), side(1.0, 3)).verdict == "different"


@pytest.mark.parametrize("layer", [35, 36])
@pytest.mark.parametrize("asked", [{"atol": 0.1}, {"tolerance": "noise", "max_hidden": 0.5}])
def test_a_small_error_does_not_turn_a_measurement_into_a_pass(layer, asked):
    exact = {35: keys(NEGATIVE_ZERO), 36: keys(name="layers.36.keys")}
    bits = exact[layer].bits().copy()
    bits[0, 0, 1, 1] ^= 1
    native = dump_of(*(exact | {layer: Tensor.of(exact[layer].name, bits, BFLOAT16)}).values())
    assert judge(native, dump_of(*exact.values()), make_criteria(**asked)).verdict == "within-tolerance"
    cloned = dump_of(keys(ZERO, before=NEGATIVE_ZERO), exact[36])
    assert judge(native, cloned, make_criteria(**asked)).verdict == "measurement"
