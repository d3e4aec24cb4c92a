import os

import mlx.core as mx
import numpy as np
import pytest

from cacheoracle.experiments.primitive.audit import audit_operation
from cacheoracle.experiments.primitive.samples import Input
from cacheoracle.reference.mlx.operations.operation import Named
from cacheoracle.tensors.dtypes import dtype_named

DTYPES = ["bfloat16", "float16", "float32"]


def audit(call, dtype="bfloat16", inputs=(), step=None, **named):
    name, *constants = call.replace(":", "planted_operations:", 1).split()
    shapes = [Input.parse(text) for text in inputs]
    return audit_operation(
        Named(name, constants, **named), dtype_named(dtype), shapes, step=step, fresh_processes=False
    )


def failures(result):
    return [(finding.id, finding.subject) for finding in result.failures]


def assert_sound(result):
    assert failures(result) == []
    assert {check.status for check in result.checks} == {"holds"}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("call", ["tan", "floor", "divide", ":sound_chain", ":gated_in_float32"])
def test_sound_operations_pass(call, dtype):
    assert_sound(audit(call, dtype))


SOUND = """abs arccos arccosh arcsin arcsinh arctan arctanh ceil cos cosh erfinv expm1 log log1p log2 negative
reciprocal round rsqrt sigmoid sign sin sinh sqrt square tanh relu relu2 relu6 leaky_relu softplus softsign
softshrink silu log_sigmoid mish hard_tanh hard_shrink add subtract multiply logaddexp maximum arctan2 remainder
l1_loss huber_loss softmax log_softmax sum max sort matmul glu losses.cross_entropy transpose
quantize""".split()  # noqa: SIM905
SOUND += ["power 2", "power 0.5", "power 2 _", "clip -1 1", "logsumexp axis=-1", "cumsum axis=-1", "median axis=-1"]
SOUND += ["rms_norm 1e-5", "layer_norm 1e-5", "LayerNorm 32", "Linear 16 8", "MaxPool2d 2", "MaxPool1d 3 1"]
SOUND += ["AvgPool2d 2", "Conv1d 4 3 3", "RoPE 32", "Embedding 8 16", "quantize bits=8", "quantize mode=mxfp4"]
SOUND += ["quantize mode=nvfp4", ":sound_norm", ":swiglu"]


@pytest.mark.slow
@pytest.mark.parametrize("call", SOUND)
def test_no_false_alarm_across_mlx(call):
    for dtype in DTYPES:
        assert_sound(audit(call, dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_gradient_of_a_zeroth_power_is_one_finding(dtype):
    assert mx.isnan(mx.grad(lambda x: x**0.0)(mx.array(0.0)))
    (finding,) = audit("power 0", dtype).failures
    assert (finding.id, finding.example.readings[0].value, finding.example.expected) == (
        "non-finite-gradient",
        "+0.0",
        0,
    )
    assert finding.count > 2  # the subnormals whose reciprocal overflows fail by the same mechanism


@pytest.mark.parametrize(
    ("call", "id", "subject", "words"),
    [
        (":dropped_gain", "wrong-gradient", "gradient.0", "if input.1 were all ones"),
        (":lost_factor", "wrong-gradient", "gradient.0", "a constant factor of 2 is lost"),
        (":slightly_off", "wrong-gradient", "gradient.0", "1.02 times"),
        (":ignores_incoming", "wrong-gradient", "gradient.0", "multiplication by the incoming gradient"),
        (":wrong_in_half", "wrong-gradient", "gradient.0", "sign"),
        (":lost_loss_scale", "wrong-gradient", "gradient.0", "a constant factor of 3 is lost"),
        (":feeds_every_winner", "wrong-tie", "gradient.0", "do not add up"),
        (":mutates_handle", "mutated-input", "input.0", "The backward changed"),
        (":mutates_buffer", "mutated-input", "input.0", "The backward changed"),
        (":mutating_forward", "mutated-input", "input.0", "The forward changed"),
        (":tied_softplus", "wrong-gradient", "gradient.0", "a tie inside it"),
        (":lossy_log1p", "lost-result", "output.0", "normal number"),
    ],
)
def test_a_planted_fault_is_one_finding(call, id, subject, words):
    result = audit(
        call, inputs=["2,8"] * ("winner" in call or "loss_" in call) or ["2,8", "8:positive"] * ("gain" in call)
    )
    assert failures(result) == [(id, subject)]
    assert words in result.failures[0].summary


@pytest.mark.parametrize(
    ("call", "dtype", "limit"),
    [
        (":overflowing_softplus", "bfloat16", 88.7),
        (":overflowing_softplus", "float16", 11.09),
        (":overflowing_softplus_in_float32", "float32", 88.7),
    ],
)
@pytest.mark.cpu
def test_a_softplus_that_overflows(call, dtype, limit):
    (finding,) = audit(call, dtype).failures
    assert finding.id == "overflow"
    assert float(finding.example.readings[0].value) == pytest.approx(limit, rel=0.01)


@pytest.mark.parametrize("call", [":naive_softmax", ":naive_softmax_in_float32"])
def test_an_array_operation_that_overflows(call):
    assert failures(audit(call, inputs=["2,8"])) == [("overflow", "output.0")]


@pytest.mark.parametrize(
    ("call", "inputs", "note"),
    [("relu", [], "kink"), ("MaxPool1d 2", ["1,8,2"], "kink"), ("sigmoid", [], "lost-subnormal")],
)
def test_notes_are_no_failures(call, inputs, note):
    result = audit(call, "float16", inputs)
    assert_sound(result)
    assert note in [finding.id for finding in result.notes]


def test_a_layer_gets_a_gain_that_is_not_one():
    result = audit("RMSNorm 8", inputs=["2,8"])
    assert_sound(result)
    assert result.call == "mlx.nn.RMSNorm(8)(input.0, weight=input.1)"
    assert np.unique(result.dump.tensor("input.1", "ordinary").values()).size == 8


def test_a_backward_given_by_name():
    assert_sound(audit("sin", backward="planted_operations:sin_backward"))
    assert failures(audit("cos", backward="planted_operations:sin_backward")) == [("wrong-gradient", "gradient.0")]
    assert failures(audit("sin", backward="planted_operations:mutating_backward")) == [("mutated-input", "incoming")]


def test_a_numpy_function_needs_its_backward_named():
    assert [check.skipped for check in audit(":numpy_sin", "float32").checks if "--backward" in check.skipped]
    assert_sound(audit(":numpy_sin", "float32", backward="planted_operations:sin_backward"))


def test_the_arguments_of_a_custom_function_are_found():
    assert audit(":sound_norm").dump.tensor("input.1", "ordinary").shape == (32,)


def test_quantizers():
    outside = [("outside-step", "restored")]
    assert_sound(audit("quantize bits=4 group_size=32"))
    assert_sound(audit(":quantize", inverse="planted_operations:dequantize"))
    assert failures(audit(":clipping_quantize", inverse="planted_operations:dequantize")) == outside
    assert_sound(audit(":to_quarters", "float32", step=0.25))
    assert failures(audit(":to_quarters", "float32", step=0.1)) == [("outside-step", "output.0")]


def test_an_operation_that_repeats_only_within_a_process(monkeypatch):
    monkeypatch.setenv("FIRST_PROCESS", str(os.getpid()))
    (finding,) = audit_operation(Named("planted_operations:unsteady")).failures
    assert (finding.id, "fresh process" in finding.summary) == ("not-repeatable", True)


def test_what_cannot_be_checked_is_not_said_to_hold():
    statuses = {check.contract: check.status for check in audit("Dropout").checks}
    assert statuses == {"range": "not checked", "derivative": "not checked", "inputs": "holds", "repeat": "fails"}


def test_the_inputs_are_every_pattern_or_the_edge_classes():
    assert np.array_equal(audit("negative", "float16").dump.tensor("input.0").bits(), np.arange(1 << 16))
    sampled = set(audit("negative", "float32").dump.tensor("input.0").bits().tolist())
    assert {0, 0x80000000, 1, 0x007FFFFF, 0x00800000, 0x7F7FFFFF, 0xFF800000, 0x7F800001, 0x7FC00000} <= sampled
