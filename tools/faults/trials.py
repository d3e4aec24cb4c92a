"""One trial: a reference, an engine with no, one or two faults, and what `diff` makes of them."""

import math
import zlib
from dataclasses import dataclass

import numpy as np

from cacheoracle.judge.result import Criteria, Result
from cacheoracle.judge.verdict import judge
from cacheoracle.tensors.dump import Dump, Tensor
from cacheoracle.tensors.hints import Quantization
from faults.catalogue import FAINT, FAULTS, Answer, Scenario
from faults.engine import DTYPES, KERNELS, Engine
from faults.models import pick, seeded, smollm2

# Faults that do not mask each other: one of the computation with one on the way out, or two in different places.
_COMPUTED = "rope-base", "rope-offset", "rope-pairing", "rope-missing", "chunk-reset", "score-scale", "routing-event"
_STORED = "head-order", "kv-swap", "axis-order", "rope-layout", "ring-order", "layer-order"
TWO_FAULTS = [
    *((first, second) for first in _COMPUTED for second in _STORED),
    *(("signed-zero", second) for second in ("flipped-bit", "rope-base", "routing-event", "nan-payload")),
    *((first, "flipped-bit") for first in ("head-order", "rope-layout", "kv-swap")),
    *((first, "non-finite") for first in ("rope-base", "rope-pairing", "head-order")),
    ("head-order", "rope-layout"),
    ("rope-base", "unwritten-rows"),
    ("chunk-reset", "rope-base"),
]


@dataclass(frozen=True)
class Trial:
    about: str
    answers: list[Answer]
    result: Result  # judged with `--tolerance noise`
    defect: float  # the largest relative L2 error that the faults add to a tensor, over its stated sensitivity

    @property
    def right(self):
        causes = self.result.causes
        if not self.answers:
            return self.result.passed
        expected = [next((cause for cause in causes if cause.id in each.ids), None) for each in self.answers]
        if None in expected or any(cause not in expected for cause in causes):
            return False
        return all(
            isinstance(got := cause.params.get(key), int | float)
            and math.isclose(got, want, rel_tol=0 if isinstance(want, int) else 0.02)
            for cause, answer in zip(expected, self.answers, strict=True)
            for key, want in answer.params.items()
        )

    @property
    def wrongly_proven(self):
        allowed = {name for answer in self.answers for name in answer.ids} | {"rounding-noise"}
        return any(cause.proof != "pattern" and cause.id not in allowed for cause in self.result.causes)

    @property
    def passed_defect(self):
        return bool(self.answers) and self.result.passed


def run_trial(names, seed, *, noisy, real=False):
    rng = np.random.default_rng([seed, noisy, zlib.crc32(" ".join(names).encode())])
    faults = [FAINT if name == "faint" else FAULTS[name] for name in names]
    model = smollm2() if real else seeded(rng, scaled=any(fault.scaled for fault in faults))
    dtype = pick(rng, [name for name in DTYPES if all(name in fault.dtypes for fault in faults)])
    tokens = model.prompt(rng, int(rng.integers(*(faults[0].lengths if faults else (2, 200)))))
    scenario = Scenario(rng, model, tokens, dtype, leads=len(faults) > 1)
    answers = []
    for fault in faults:
        answers.append(fault.plant(scenario))
        scenario.leads, scenario.earliest = False, int(names[0] in ("signed-zero", "chunk-reset"))

    kernels = "fused" if "truncation" in names else pick(rng, KERNELS)
    reference = Engine(dtype, kernels)
    own_dtype, own_kernels = dtype, pick(rng, [other for other in KERNELS if other != kernels]) if noisy else kernels
    if noisy and "nan-payload" not in names and not scenario.quantized and rng.random() < 0.4:
        own_dtype = pick(rng, list(DTYPES))
    if not faults and rng.random() < 0.15:
        scenario.quantized = True
    oracle = reference.prefill(model, tokens)
    native = Engine(own_dtype, own_kernels, scenario.steps).prefill(model, tokens)
    if scenario.quantized:
        native, oracle = quantized(native), quantized(oracle)
    for edit in scenario.edits:
        edit(native, oracle)
    # A float32 computation with a narrow cache, dumped as float32, would truly be `narrowed`.
    widened = rng.random() < 0.2 and not scenario.quantized and not (own_kernels == "fused" and own_dtype != dtype)
    if widened:
        native = {name: array.astype(np.float32) for name, array in native.items()}

    config = model.config if rng.random() < 0.6 or scenario.needs_config else None
    state = {None: {"offset": len(tokens)}} if scenario.native_state else {}
    sides = dump(native, state={None: scenario.native_state}), dump(oracle, tokens=tokens, config=config, state=state)
    result = judge(*sides, Criteria(accept_noise=True))
    about = (
        f"{own_dtype}{' widened' * widened} {own_kernels} against {dtype} {kernels}, {len(tokens)} tokens, "
        f"head size {model.head_dim}, {model.rope}, {'with' if config else 'no'} config"
    )
    defect = 0.0
    if faults and result.passed:
        correct = Engine(own_dtype, own_kernels).prefill(model, tokens)
        defect = _largest_defect(native, quantized(correct) if scenario.quantized else correct, result)
    return Trial(about, answers, result, defect)


def _largest_defect(native, correct, result):
    def size(name):
        ours, theirs = native[name].astype(np.float64), correct[name].astype(np.float64)
        return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)

    limits = result.explanation.limits
    return max((size(name) / limit for (_, name), limit in limits.items() if not name.endswith("codes")), default=0)


def dump(arrays, **fields):
    def packing(name):
        return Quantization(8) if name.endswith(".codes") else None

    tensors = [
        Tensor.of(name, np.ascontiguousarray(array), quantization=packing(name)) for name, array in arrays.items()
    ]
    return Dump("generated", tensors, **fields)


def quantized(cache, group=16):
    """8-bit affine groups, packed as MLX packs them."""
    parts = {}
    for name, array in cache.items():
        groups = array.astype(np.float32).reshape(*array.shape[:-1], -1, group)
        biases = groups.min(-1, keepdims=True)
        scales = np.maximum(groups.max(-1, keepdims=True) - biases, 1e-6) / 255
        codes = np.rint((groups - biases) / scales).astype(np.uint8).reshape(array.shape)
        parts[f"{name}.codes"] = np.ascontiguousarray(codes).view(np.uint32)
        parts[f"{name}.scales"], parts[f"{name}.biases"] = (x[..., 0].astype(array.dtype) for x in (scales, biases))
    return parts
