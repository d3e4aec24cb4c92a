"""How coarsely values were really rounded, which the dtype of a dump often does not say."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from cacheoracle.causes import thresholds as th
from cacheoracle.causes.pair import TensorPair
from cacheoracle.causes.reading import finite, first_elements, median
from cacheoracle.tensors.dtypes import BFLOAT16, FLOAT8_E4M3, FLOAT8_E5M2, FLOAT16, FLOAT32, Array, DType, find_dtype
from cacheoracle.tensors.dump import Tensor
from cacheoracle.tensors.sources import Source

TF32_EPSILON = 2.0**-10
_ROUNDING = 0.21  # epsilons; the relative L2 error of rounding to a floating-point type once


def precision_of(numbers: Array, stored: DType) -> DType:
    """Return the dtype in which values were held before they were widened for the dump.

    They must use its last bit, and be many: masks and counts have short mantissas without having been rounded.
    """
    sample = numbers.ravel()[:4096]
    sample = sample[np.isfinite(sample)]
    used = int(np.bitwise_or.reduce(sample.view(f"<u{sample.itemsize}")))
    mantissa = np.finfo(sample.dtype).nmant + 1 - (used & -used).bit_length()
    for dtype in (FLOAT8_E5M2, FLOAT8_E4M3, BFLOAT16, FLOAT16, FLOAT32):
        if mantissa == dtype.mantissa < stored.mantissa and len(set(sample[:256].tolist())) >= th.DISTINCT_VALUES:
            return dtype
    return stored


def with_steps(pairs: list[TensorPair], *, probes: bool) -> list[TensorPair]:
    """Give each quantized tensor the step of its grid, as its dump declares it or as its values show it.

    Some models round their own cache to a few bits and store it in floats, and engines widen an fp8 cache to dump it.
    Layers are alike in that, so only the first tensor of each kind is read, and none if no value differs.
    """
    differs = any(pair.comparison and pair.comparison.max_error for pair in pairs)
    seen: dict[str, list[float]] = {}
    result = []
    for pair in pairs:
        steps = [_declared_step(side, pair.code_bits) for side in (pair.stored.native, pair.stored.oracle)]
        cached = pair.role or (pair.layer is not None and not probes and not pair.key.component)
        if differs and cached and pair.numeric and not pair.code_bits:
            if pair.key.part not in seen and len(seen) < 16:
                seen[pair.key.part] = [_seen_step(pair.native), _seen_step(pair.oracle)]
            steps = [declared or shown for declared, shown in zip(steps, seen.get(pair.key.part, steps), strict=True)]
        same_codes = min(steps) > max(steps) / th.SAME_GRID
        result.append(replace(pair, step=max(steps), same_codes=same_codes) if any(steps) else pair)
    return result


def _declared_step(tensor: Tensor, code_bits: int) -> float:
    decoded = tensor.quantization if tensor.quantization and tensor.quantization.decoded_from else None
    dtype = (find_dtype(decoded.decoded_from or "") if decoded else None) or tensor.dtype
    if dtype.is_float and dtype.size == 1:
        return _ROUNDING * th.GRID_PER_ERROR * dtype.epsilon
    bits = code_bits or (decoded.bits if decoded else 0)
    return th.CODE_RANGE / 2.0**bits if 0 < bits <= 16 else 0.0


def _seen_step(source: Source) -> float:
    """Neighbouring elements share a scale, so a coarse grid makes their magnitudes repeat."""
    dims = source.shape[3]
    run, numbers = min(dims, 16), np.abs(first_elements(source, 4096).astype(np.float64))
    too_few = run < th.GRID_DIMS or numbers.size < max(dims, th.GRID_ELEMENTS)
    if too_few or not np.isfinite(numbers).all() or len(set(numbers.tolist())) < 3:
        return 0.0
    runs = numbers[: numbers.size // dims * dims].reshape(-1, dims)[:, : dims // run * run].reshape(-1, run)
    live = (runs[:, :, None] > 0) & (runs[:, None] > 0) & ~np.eye(run, dtype=bool)
    repeats = np.count_nonzero(live & (runs[:, :, None] == runs[:, None])) / max(int(live.sum()), th.GRID_PAIRS)
    gaps = np.diff(np.sort(runs), axis=1) / np.sqrt(np.mean(np.square(runs)))
    # Two normal values have the same magnitude with a chance of step / sqrt(pi). Values that lie close together
    # repeat in any dtype, which their small gaps show.
    step = min(repeats * np.sqrt(np.pi), median(gaps[gaps > 0]), 1.0)
    return float(step) if step > th.COARSE_GRID else 0.0


def tf32_epsilon(pairs: Iterable[TensorPair]) -> float:
    """Return the epsilon of float32 tensors whose matrix products round their inputs to 10 bits, or else 0.

    The first layer's values come from one product, so the size of that error is known. It must also be random: what
    all elements of a row or of a channel share could come from a norm's epsilon or from a bias.
    """
    first = (x for x in pairs if x.layer == 0 and not x.key.mtp and x.numeric and x.size >= th.TF32_ELEMENTS)
    pair = min(first, key=lambda each: (each.role != "values", each.equal), default=None)
    if pair is None or {pair.native.dtype, pair.oracle.dtype} != {FLOAT32} or pair.compared_error > TF32_EPSILON:
        return 0.0
    if pair.compared_error < TF32_EPSILON / th.TF32_RANGE or pair.rows < 2:
        return 0.0
    sides = pair.numbers(*pair.sample_rows())
    if any(precision_of(side, FLOAT32) != FLOAT32 for side in sides):
        return 0.0
    native, oracle = (side.transpose(1, 0, 2).reshape(side.shape[1], -1) for side in finite(*sides))
    energy = np.maximum(np.square(oracle).sum(1), 1e-300)
    gains = ((native - oracle) * oracle).sum(1) / energy
    rest = native - oracle - gains[:, None] * oracle
    rest -= rest.mean(0)
    rest -= oracle * (rest * oracle).sum(0) / np.maximum(np.square(oracle).sum(0), 1e-300)
    roundings = median(np.sqrt(np.square(rest).sum(1) / energy)) / (_ROUNDING * TF32_EPSILON)
    if not 1 / th.TF32_SPREAD < roundings / 2**0.25 < th.TF32_SPREAD:  # one input is rounded, or both
        return 0.0
    truncates = median(gains) < -th.TOWARDS_ZERO * TF32_EPSILON  # as tensor cores do with unconverted inputs
    return th.TF32_TRUNCATION * TF32_EPSILON if truncates else TF32_EPSILON
