"""Measure the habits by which one device's arithmetic differs from another's."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np


def measure_habits() -> dict[str, bool]:
    subnormal = mx.array(np.full(64, 1e-40, np.float32))
    rng = np.random.default_rng(0)
    rows, layer = mx.array(rng.standard_normal((64, 512), np.float32)), nn.Linear(512, 512, bias=False)
    layer.weight = mx.array(rng.standard_normal((512, 512), np.float32))
    return {
        "flushes_subnormals": not np.array(subnormal * 2).any(),
        "depends_on_rows": not np.array_equal(layer(rows[:1]), layer(rows)[:1]),
        # A product with the identity is exact, unless the operands are first cut to TF32's ten bits of mantissa.
        "uses_tf32": not np.allclose(rows @ mx.eye(512), rows, rtol=1e-5, atol=0),
    }
