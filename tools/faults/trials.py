"""One trial: a reference, an engine with no, one or two faults, and what `diff` makes of them."""

import math
import zlib
from dataclasses import dataclass

import numpy as np

from cacheoracle.judge.result import MAX_HIDDEN, Criteria, Result
from cacheoracle.judge.verdict import judge
from cacheoracle.tensors.dump import Dump, Tensor
from cacheoracle.tensors.hints import Quantization
from cacheoracle.tensors.names import TensorKey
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


OUTCOMES = "named", "located only", "wrong", "passed", "no verdict"
_LOCATING = "unknown", "boundary", "isolated-rows"


@dataclass(frozen=True)
class Trial:
    about: str
    answers: list[Answer]
    result: Result  # judged with `--tolerance noise`, however much that could hide
    defect: float  # the largest relative L2 error that the faults add to a tensor, over its stated sensitivity
    layer: int | None  # the first whose cache a single fault changes

    @property
    def outcome(self):
        """One of OUTCOMES. Any false statement makes a trial wrong, whatever its grade and whatever else was named."""
        causes = self.result.causes
        if self.result.passed:
            return "no verdict" if causes and causes[0].details["sensitivity"] > MAX_HIDDEN else "passed"
        if not self.answers or not all(map(self._is_true, causes)):
            return "wrong"
        named = [cause for cause in causes if cause.id not in _LOCATING]
        complete = all(any(_matches(cause, answer) for cause in named) for answer in self.answers)
        return "named" if complete else "located only"

    @property
    def right(self):
        """Whether `diff` gave the best answer that it has for these faults."""
        if not self.answers:
            return self.outcome == "passed"
        found = all(any(_matches(cause, answer) for cause in self.result.causes) for answer in self.answers)
        return found and self.outcome in ("named", "located only")

    @property
    def wrongly_proven(self):
        return any(cause.proof != "pattern" and not self._is_true(cause) for cause in self.result.causes)

    def _is_true(self, cause):
        if cause.id in _LOCATING and self.layer not in (None, TensorKey.of(cause.tensor or "").layer):
            return False
        return (
            cause.id == "unknown"
            or any(_matches(cause, answer, partly=True) for answer in self.answers)
            or self._starts_right(cause)
        )

    def _starts_right(self, cause):
        """A pattern that only says where the damage starts is true of any fault that starts there."""
        return cause.id in _LOCATING and any(
            cause.params["position"] == each.params.get("position") for each in self.answers
        )


def _matches(cause, answer, partly=False):
    """With `partly`, a parameter that the cause does not state is no mismatch."""
    return cause.id in answer.ids and all(
        math.isclose(cause.params[key], want, rel_tol=0 if isinstance(want, int) else 0.02)
        if key in cause.params
        else partly
        for key, want in answer.params.items()
    )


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

    kernels = "fused" if "truncation" in names else pick(rng, list(KERNELS))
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

    config = model.config | scenario.more_config if rng.random() < 0.6 or scenario.needs_config else None
    state = {None: {"offset": len(tokens)}} if scenario.native_state else {}
    sides = dump(native, state={None: scenario.native_state}), dump(oracle, tokens=tokens, config=config, state=state)
    result = judge(*sides, Criteria(accept_noise=True, max_hidden=1))
    about = (
        f"{own_dtype}{' widened' * widened} {own_kernels} against {dtype} {kernels}, {len(tokens)} tokens, "
        f"head size {model.head_dim}, {model.rope}, {'with' if config else 'no'} config"
    )
    correct = Engine(own_dtype, own_kernels).prefill(model, tokens) if faults else {}
    correct = quantized(correct) if scenario.quantized else correct
    defect = _largest_defect(native, correct, result) if faults and result.passed else 0.0
    changed = (name for name, array in correct.items() if not np.array_equal(native[name], array))
    layer = min((TensorKey.of(name).layer for name in changed), default=None) if len(faults) == 1 else None
    return Trial(about, answers, result, defect, layer)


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
