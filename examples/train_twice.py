"""Train one small network twice from identical weights, and record every step for `cacheoracle sweep`.

The oracle is MLX with automatic differentiation. The native side is NumPy with a backward pass written by hand, as a
port would have. The network is a linear mix of sensors, a norm, max pooling and a linear head. Its inputs are slow
waves, so the neighbours in a pooling window are close, and now and then rounding decides which is the largest.

    python examples/train_twice.py runs
    cacheoracle sweep runs/numpy runs/mlx
"""

import argparse
from pathlib import Path

import mlx.core as mx
import numpy as np

from cacheoracle.experiments.recorder import Recorder

BATCH, SENSORS, CHANNELS, LENGTH, WINDOW = 16, 8, 4, 256, 4
RATE, EPSILON = 0.03, 1e-5


def first_weights(seed):
    random = np.random.default_rng(seed)
    weights = {
        "mix": random.normal(0, 0.3, (CHANNELS, SENSORS)),
        "norm": random.uniform(0.5, 1.5, (CHANNELS, 1)).repeat(LENGTH, axis=1),
        "head": random.normal(0, 0.05, (CHANNELS * LENGTH // WINDOW, SENSORS)),
    }
    return {name: weight.astype(np.float32) for name, weight in weights.items()}


def batch(seed, step):
    """Waves as [batch, sensor, time], and as targets their sizes."""
    random = np.random.default_rng([seed, step])
    sizes, speeds, phases = random.normal(0, 1, (3, BATCH, SENSORS, 1))
    waves = sizes * np.cos(speeds * np.linspace(0, 1, LENGTH) + phases)
    return waves.astype(np.float32), sizes[..., 0].astype(np.float32)


def mlx_gradients(weights, inputs, targets, record):
    """Differentiates one operation at a time, so that the gradients between them can be recorded."""
    operations = {
        "mix": lambda x, weight: weight @ x,
        "norm": lambda x, gain: gain * mx.fast.rms_norm(x, None, EPSILON),
        "pool": lambda x: x.reshape(BATCH, -1, WINDOW).max(axis=-1),
        "head": lambda x, weight: x @ weight,
    }
    x, arguments, gradients = mx.array(inputs), {}, {}
    for name, operation in operations.items():
        arguments[name] = [x, weights[name]] if name in weights else [x]
        x = record.forward(name, operation(*arguments[name]))
    back = mx.grad(lambda outputs: mx.mean((outputs - mx.array(targets)) ** 2))(x)
    for name, operation in reversed(operations.items()):
        back, *of_weight = mx.vjp(operation, arguments[name], [back])[1]
        if name != "mix":
            record.activation_gradient(name, back)
        if of_weight:
            gradients[name] = of_weight[0]
    return gradients


def numpy_gradients(weights, inputs, targets, record, bug=False):
    mixed = record.forward("mix", np.einsum("cs,bst->bct", weights["mix"], inputs))
    size = np.sqrt(np.mean(mixed**2, axis=-1, keepdims=True) + np.float32(EPSILON))
    unit = mixed / size
    windows = record.forward("norm", weights["norm"] * unit).reshape(BATCH, -1, WINDOW)
    pooled = record.forward("pool", windows.max(axis=-1))
    outputs = record.forward("head", pooled @ weights["head"])

    of_outputs = 2 * (outputs - targets) / outputs.size
    of_pooled = record.activation_gradient("head", of_outputs @ weights["head"].T)
    chosen = np.arange(WINDOW) == windows.argmax(axis=-1)[..., None]
    of_normed = record.activation_gradient("pool", np.where(chosen, of_pooled[..., None], 0).reshape(unit.shape))
    of_unit = of_normed if bug else of_normed * weights["norm"]
    of_mixed = (of_unit - unit * np.mean(of_unit * unit, axis=-1, keepdims=True)) / size
    record.activation_gradient("norm", of_mixed)
    return {
        "head": pooled.T @ of_outputs,
        "norm": (of_normed * unit).sum(axis=0),
        "mix": np.einsum("bct,bst->cs", of_mixed, inputs),
    }


def train(folder, steps=40, seed=0, bug=False, batches=False):
    sides = {
        "mlx": (mlx_gradients, mx.array),
        "numpy": (lambda *arguments: numpy_gradients(*arguments, bug=bug), np.array),
    }
    for side, (gradients_of, as_array) in sides.items():
        weights = {name: as_array(weight) for name, weight in first_weights(seed).items()}
        for step in range(steps):
            record = Recorder(run=f"{side}, seed {seed}{', with the bug' * (bug and side == 'numpy')}", step=step)
            gradients = record.parameter_gradient("", gradients_of(weights, *batch(seed, step), record))
            if not batches:
                deltas = record.weight_delta("", {name: -RATE * gradient for name, gradient in gradients.items()})
                weights = {name: weight + deltas[name] for name, weight in weights.items()}
            record.write(folder / side / f"{'batch' if batches else 'step'}-{step:03}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="gets the two series, numpy/ and mlx/")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--bug", action="store_true", help="leave the gain out of the norm's input gradient")
    parser.add_argument(
        "--batches", action="store_true", help="keep the first weights, so that each batch stands alone"
    )
    train(**vars(parser.parse_args()))
