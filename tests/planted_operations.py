"""Operations with one fault each, and their sound twins."""

import os

import mlx.core as mx
import numpy as np


def _norm(gain_in_backward):
    @mx.custom_function
    def norm(x, gain):
        return mx.fast.rms_norm(x, gain, 1e-5)

    @norm.vjp
    def backward(primals, incoming, output):
        x, gain, incoming = (each.astype(mx.result_type(each, mx.float32)) for each in (*primals, incoming))
        inverse = mx.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5)
        unit, scaled = x * inverse, incoming * gain if gain_in_backward else incoming
        to_x = inverse * (scaled - unit * (scaled * unit).mean(-1, keepdims=True))
        return to_x.astype(output.dtype), (incoming * unit).sum(0).astype(output.dtype)

    return norm


def _with_backward(forward, backward):
    function = mx.custom_function(forward)
    function.vjp(backward)
    return function


def _overwriting_the_handle(x, incoming, output):
    x *= 2
    return incoming * mx.cos(x / 2)


def _overwriting_the_buffer(x, incoming, output):
    gradient = incoming * mx.cos(x)
    mx.eval(gradient, x)
    np.array(x.view(mx.uint8), copy=False)[:] = 0
    return gradient


def _pool(x):
    return x.reshape(*x.shape[:-1], -1, 2).max(-1)


def _winners(x, output):
    return x == mx.repeat(output, 2, -1)


def _loss(x):
    return 3 * (x * x).mean()


sound_norm, dropped_gain = _norm(True), _norm(False)
sound_chain = _with_backward(lambda x: mx.tanh(2 * x), lambda x, g, y: 2 * g * (1 - y * y))
lost_factor = _with_backward(lambda x: mx.tanh(2 * x), lambda x, g, y: g * (1 - y * y))
slightly_off = _with_backward(mx.tanh, lambda x, g, y: 1.02 * g * (1 - y * y))
ignores_incoming = _with_backward(mx.sin, lambda x, g, y: mx.cos(x))
wrong_in_half = _with_backward(mx.sin, lambda x, g, y: g * mx.cos(x) * (-1 if x.itemsize == 2 else 1))
mutates_handle = _with_backward(mx.sin, _overwriting_the_handle)
mutates_buffer = _with_backward(mx.sin, _overwriting_the_buffer)
feeds_every_winner = _with_backward(_pool, lambda x, g, y: mx.repeat(g, 2, -1) * _winners(x, y))
lost_loss_scale = _with_backward(_loss, lambda x, g, y: g * 2 * x / x.size)


def sin_backward(incoming, x):
    return incoming * mx.cos(x)


def mutating_backward(incoming, x):
    gradient = incoming * mx.cos(x)
    incoming[...] = 0
    return gradient


def mutating_forward(x):
    x += 1
    return x


def overflowing_softplus(x):
    return mx.log1p(mx.exp(x))


def overflowing_softplus_in_float32(x):
    return mx.log1p(mx.exp(x.astype(mx.float32))).astype(x.dtype)


def tied_softplus(x):
    return mx.maximum(x, 0) + mx.log1p(mx.exp(-mx.abs(x)))


def swiglu(gate, x):
    return gate * mx.sigmoid(gate) * x


def numpy_sin(x):
    return np.sin(np.array(x))


def lossy_log1p(x):
    return mx.log(1 + x)


def naive_softmax(x):
    return mx.exp(x) / mx.exp(x).sum(-1, keepdims=True)


def naive_softmax_in_float32(x):
    return naive_softmax(x.astype(mx.float32)).astype(x.dtype)


def gated_in_float32(x):
    """Its float64 result has only the digits of float32, and does not show it."""
    return mx.sin(x.astype(mx.float32)) * mx.tanh(x)


def unsteady(x):
    return x * (1 if os.getpid() == int(os.environ["FIRST_PROCESS"]) else -1)


def quantize(x, levels=127):
    scales = mx.abs(x).max(-1, keepdims=True).astype(mx.float32) / 127
    return mx.clip(mx.round(x / mx.maximum(scales, 1e-30)), -levels, levels).astype(mx.int8), scales


def clipping_quantize(x):
    return quantize(x, 100)


def dequantize(codes, scales):
    return codes * scales


def to_quarters(x):
    return mx.round(4 * x) / 4
