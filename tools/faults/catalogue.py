"""The faults. Each plants itself in a scenario and returns the answer that `diff` should give."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import ml_dtypes
import numpy as np

from faults.engine import DTYPES
from faults.models import Model, pick


@dataclass
class Scenario:
    rng: np.random.Generator
    model: Model
    tokens: list[int]
    dtype: str
    earliest: int = 0  # the first layer in which a fault of the computation may lie
    leads: bool = False  # the fault being planted must come before another
    steps: dict[str, Callable] = field(default_factory=dict)  # faults of the computation
    edits: list[Callable] = field(default_factory=list)  # faults on the way out: they change (native, oracle) in place
    quantized: bool = False
    needs_config: bool = False
    more_config: dict = field(default_factory=dict)
    native_state: dict = field(default_factory=dict)

    def layer(self, spare=0):
        return int(self.rng.integers(self.earliest, self.model.layers - spare))

    def position(self):
        return int(self.rng.integers(4, len(self.tokens)))

    def first_decoded(self):
        """The last one to six tokens stand for decode steps."""
        return len(self.tokens) - int(self.rng.integers(1, 7))

    def change(self, step, function, *, spare=0, alone=0.3):
        """In every layer, or with the probability `alone` in a single one."""
        only = self.layer(spare) if self.earliest or self.rng.random() < alone else None
        self.steps[step] = lambda layer, correct: function(correct) if only in (None, layer) else correct

    def each(self, function, suffix=""):
        self.edits.append(
            lambda native, _: native.update({n: function(x) for n, x in native.items() if n.endswith(suffix)})
        )

    def plant(self, native_value, oracle_value):
        name = f"layers.{0 if self.leads else self.layer()}.{pick(self.rng, ['keys', 'values'])}"
        index = 0, self.rng.integers(self.model.kv_heads), self.position(), self.rng.integers(self.model.head_dim)

        def edit(native, oracle):
            native[name][index], oracle[name][index] = native_value, oracle_value

        self.edits.append(edit)


@dataclass(frozen=True)
class Answer:
    ids: tuple[str, ...]  # any one of them is right; `unknown`, `boundary` and `isolated-rows` only locate a fault
    params: dict = field(default_factory=dict)


@dataclass(frozen=True)
class Fault:
    plant: Callable[[Scenario], Answer]
    under_noise: bool = True
    dtypes: tuple[str, ...] = tuple(DTYPES)
    lengths: tuple[int, int] = (12, 100)
    scaled: bool = False  # needs a model whose config scales RoPE


FAULTS: dict[str, Fault] = {}


def fault(**needs):
    def register(plant):
        FAULTS[plant.__name__.replace("_", "-")] = Fault(plant, **needs)
        return plant

    return register


def named(*ids, **params):
    return Answer(ids, params)


def as_bits(array):
    return array.view(f"u{array.itemsize}")


@fault(under_noise=False)
def signed_zero(s):
    s.plant(-0.0, 0.0)
    return named("signed-zero")


@fault()
def nan_payload(s):
    nan = np.array([np.nan], DTYPES[s.dtype])
    s.plant((as_bits(nan) | 1).view(nan.dtype)[0], nan[0])
    return named("nan-payload")


@fault(under_noise=False)
def subnormal_flush(s):
    for pattern in s.rng.integers(1, 100, s.rng.integers(1, 20)):
        s.plant(0.0, np.array([pattern], as_bits(np.zeros(1, DTYPES[s.dtype])).dtype).view(DTYPES[s.dtype])[0])
    return named("subnormal-flush")


@fault(under_noise=False, dtypes=("bfloat16",))
def truncation(s):
    s.steps["stored"] = lambda _, x: (as_bits(np.ascontiguousarray(x)) & 0xFFFF0000).view(np.float32)
    return named("truncation")


@fault(under_noise=False, dtypes=("float32",))
def narrowed(s):
    narrow = DTYPES[pick(s.rng, ["float16", "bfloat16"])]
    if s.rng.random() < 0.5:
        s.steps["stored"] = lambda _, x: x.astype(narrow)
    else:
        s.each(lambda x: x.astype(narrow).astype(np.float32))
    return named("narrowed")


@fault()
def non_finite(s):
    first, position, value = s.layer(), s.position(), pick(s.rng, [np.nan, np.inf])

    def edit(native, _):
        for name, array in native.items():
            if int(name.split(".")[1]) >= first:
                array[:, :, position:] = value

    s.edits.append(edit)
    return named("non-finite")


@fault()
def flipped_bit(s):
    name, position = f"layers.{s.layer()}.{pick(s.rng, ['keys', 'values'])}", s.position()

    def edit(native, _):
        row = native[name][0, 0, position]
        row[np.argmax(np.abs(row))] *= 2

    s.edits.append(edit)
    return named("unknown")


@fault()
def axis_order(s):
    order = pick(s.rng, [(0, 2, 1, 3), (0, 1, 3, 2), (0, 3, 1, 2)])
    s.each(lambda x: x.transpose(order).reshape(x.shape), pick(s.rng, ["", "", "values"]))
    return named("axis-order")


@fault()
def stride_ignored(s):
    spare = pick(s.rng, [1, 7, 256 - len(s.tokens) % 256, 4096])
    s.each(lambda x: np.pad(x, [(0, 0), (0, 0), (0, spare), (0, 0)]).ravel()[: x.size].reshape(x.shape))
    return named("stride-ignored")


@fault()
def head_order(s):
    heads = np.arange(s.model.kv_heads)
    order = pick(s.rng, [heads[::-1], np.roll(heads, 1)])
    s.each(lambda x: x[:, order])
    return named("head-order")


def _take_layers(s, order):
    def edit(native, _):
        before = dict(native)
        for layer, source in enumerate(order):
            for role in ("keys", "values"):
                native[f"layers.{layer}.{role}"] = before[f"layers.{source}.{role}"].copy()

    s.edits.append(edit)


@fault()
def layer_order(s):
    layers, first = np.arange(s.model.layers), s.layer(1)
    swapped = layers.copy()
    swapped[[first, first + 1]] = first + 1, first
    _take_layers(s, pick(s.rng, [layers[::-1], np.roll(layers, 1), swapped]))
    return named("layer-order")


@fault()
def duplicate_layers(s):
    layers, first = np.arange(s.model.layers), s.layer(1)
    _take_layers(s, pick(s.rng, [layers * 0, layers * 0 + layers[-1], np.where(layers == first + 1, first, layers)]))
    return named("duplicate-layers")


@fault()
def kv_swap(s):
    other = {"keys": "values", "values": "keys"}
    s.edits.append(
        lambda native, _: native.update({f"{n.rpartition('.')[0]}.{other[n.split('.')[2]]}": native[n] for n in native})
    )
    return named("kv-swap")


@fault()
def ring_order(s):
    keep, shift = pick(s.rng, [0, 0, 4]), int(s.rng.integers(1, len(s.tokens) - 4))
    s.each(lambda x: np.concatenate([x[:, :, :keep], np.roll(x[:, :, keep:], shift, 2)], 2))
    return named("ring-order")


@fault()
def rope_layout(s):
    dims, order = s.model.rope.dims, np.arange(s.model.head_dim)
    order[:dims] = order[:dims].reshape((-1, 2) if s.model.rope.neighbours else (2, -1)).T.ravel()
    s.each(lambda x: x[..., order], "keys")
    return named("rope-layout")


@fault()
def rope_pairing(s):
    s.change("rope", lambda rope: replace(rope, neighbours=not rope.neighbours))
    return named("rope-pairing")


@fault()
def rope_width(s):
    dims = s.model.head_dim if s.model.rope.dims < s.model.head_dim else s.model.head_dim // 2
    s.change("rope", lambda rope: replace(rope, dims=dims))
    return named("rope-pairing", "rope-frequency")


@fault()
def rope_base(s):
    base = pick(s.rng, [other for other in (1e4, 2.5e4, 1e5, 5e5, 1e6, 5e6) if other != s.model.rope.base])
    s.change("rope", lambda rope: replace(rope, base=base))
    return named("rope-frequency", base=base)


@fault()
def rope_scale(s):
    scale = pick(s.rng, [0.125, 0.25, 0.5, 0.9, 2.0])
    s.change("rope", lambda rope: replace(rope, scale=scale))
    return named("rope-frequency", **({} if s.model.rope.scaling else {"scale": scale}))


@fault(scaled=True)
def rope_unscaled(s):
    s.change("rope", lambda rope: replace(rope, scaling=None))
    return named("rope-frequency")


@fault()
def rope_offset(s):
    position, offset = pick(s.rng, [0, s.position(), s.position()]), pick(s.rng, [1, -1, 3, 17, 300])
    if position and s.rng.random() < 0.3:
        s.change("positions", lambda positions: positions % position)
        return named("rope-offset", offset=-position, position=position)
    s.change("positions", lambda positions: positions + offset * (positions >= position))
    return named("rope-offset", offset=offset, position=position)


@fault()
def rope_missing(s):
    # Against an oracle that halves its positions, no rotation is the same turn as halved positions against a plain one.
    s.needs_config = (s.model.rope.scaling or {}).get("rope_type") == "linear"
    s.change("rope", lambda rope: replace(rope, scale=0.0, scaling=None))
    return named("rope-missing")


@fault(lengths=(270, 330))
def rope_position_precision(s):
    s.change(pick(s.rng, ["positions", "angles"]), lambda x: x.astype(DTYPES["bfloat16"]).astype(np.float32), alone=0)
    return named("rope-position-precision")


@fault()
def token_mismatch(s):
    at = s.position()
    changes = [lambda t: t[:1] + t, lambda t: t[1:], lambda t: [*t[:at], t[at] ^ 1, *t[at + 1 :]]]
    changes += [lambda t: t[:1] + t[:-1], lambda t: [*t[1:], 5]]
    s.change("tokens", pick(s.rng, changes), alone=0)
    return named("token-mismatch")


@fault()
def stale_rows(s):
    at = s.position()
    drafts = [s.tokens[at] ^ 1, 7, 9][: s.rng.integers(1, 4)]
    s.change("tokens", lambda tokens: tokens[:at] + drafts + tokens[at:], alone=0)
    return named("stale-rows", position=at)


@fault()
def unwritten_rows(s):
    at = s.position()
    rows = np.arange(len(s.tokens))[:, None]
    stop = pick(s.rng, [len(s.tokens), len(s.tokens), at + 2])
    s.each(lambda x: np.where((rows >= at) & (rows < stop), np.zeros_like(x), x))
    return named("unwritten-rows", position=at)


@fault(under_noise=False)
def metadata(s):
    s.native_state["offset"] = len(s.tokens) + 1
    return named("metadata")


@fault()
def quant_scales(s):
    s.quantized, prefix, kind = True, f"layers.{s.layer()}.{pick(s.rng, ['keys', 'values'])}", s.rng.integers(3)

    def edit(native, _):
        scales, biases = native[f"{prefix}.scales"], native[f"{prefix}.biases"]
        wrong = [(biases, scales), (np.roll(scales, 1, 2), np.roll(biases, 1, 2)), (scales + scales, biases)][kind]
        native[f"{prefix}.scales"], native[f"{prefix}.biases"] = wrong

    s.edits.append(edit)
    return named("quant-scales")


def _mask(s, visible):
    s.change("causal", lambda mask: visible(*np.indices(mask.shape)), spare=1, alone=0)


@fault()
def causal_leak(s):
    _mask(s, pick(s.rng, [lambda q, k: k >= 0, lambda q, k: k <= q + 1, lambda q, k: k // 8 <= q // 8]))
    return named("causal-leak")


@fault()
def chunk_reset(s):
    size = s.position()
    _mask(s, lambda q, k: (k <= q) & (k // size == q // size))
    return named("boundary", "isolated-rows", position=size)


@fault(lengths=(12, 48))
def window(s):
    size = s.position()
    _mask(s, lambda q, k: (k <= q) & (q - k < size))
    return named("boundary", "isolated-rows", position=size)


@fault()
def routing_event(s):
    at = s.position()

    def reroute(output):
        output[at] = 0.5 * output[at] + 0.5 * np.roll(output[at], 1)
        return output

    s.change("mlp-branch", reroute, spare=1, alone=1)
    s.needs_config, s.more_config = True, {"num_experts": 8}
    return named("routing-event", position=at)


@fault()
def stale_page(s):
    """One token also attends to a row that is not its own past, in a model that has no router."""
    at = min(s.position(), len(s.tokens) - 2)
    _mask(s, lambda q, k: (k <= q) | ((q == at) & (k < at + 9)))
    return named("isolated-rows", "boundary", position=at)


@fault()
def mask_hides_own_token(s):
    _mask(s, lambda q, k: (k < q) | (k == 0))
    return named("unknown")


@fault()
def decode_at_zero(s):
    first = s.first_decoded()
    s.change("positions", lambda positions: np.where(positions < first, positions, 0), alone=0)
    return named("rope-offset", offset=-first, position=first)


@fault()
def decode_offset(s):
    first, offset = s.first_decoded(), pick(s.rng, [1, -1])
    s.change("positions", lambda positions: np.where(positions < first, positions, positions + offset), alone=0)
    return named("rope-offset", offset=offset, position=first)


@fault()
def decode_unwritten(s):
    first = s.first_decoded()
    s.each(lambda x: np.where(np.arange(len(s.tokens))[:, None] < first, x, np.zeros_like(x)))
    return named("unwritten-rows", position=first)


@fault()
def decode_hides_own_token(s):
    first = s.first_decoded()
    _mask(s, lambda q, k: np.where(q < first, k <= q, k < q))
    return named("boundary", "isolated-rows", position=first)


@fault()
def decode_forgets_prompt(s):
    first = s.first_decoded()
    _mask(s, lambda q, k: (k <= q) & ((q < first) | (k >= first)))
    return named("boundary", "isolated-rows", position=first)


@fault()
def activation(s):
    s.change("activation", lambda _: "gelu_tanh", spare=1, alone=0)
    return named("unknown")


@fault()
def norm_eps(s):
    s.change("eps", lambda _: 1e-6, alone=0)
    return named("unknown")


@fault()
def grouped_heads(s):
    s.change("kv-heads", lambda owners: np.arange(len(owners)) % s.model.kv_heads, spare=1)
    return named("unknown")


@fault()
def score_scale(s):
    power = pick(s.rng, [0, 2])
    s.change("score-scale", lambda scale: scale**power, spare=1)
    return named("unknown")


@fault()
def mlp_gain(s):
    gain = pick(s.rng, [0.5, 2.0])
    s.change("mlp-branch", lambda output: output * gain, spare=1)
    return named("unknown")


def _faint(s):
    """A defect of any size from far under the noise to far above it. It tests the stated sensitivity."""
    size = 1 + float(ml_dtypes.finfo(DTYPES[s.dtype]).eps) * np.exp(
        s.rng.uniform(-1, 5 if s.dtype != "float32" else 12)
    )
    kinds = {
        "rope": lambda rope: replace(rope, base=rope.base * size**4),
        "score-scale": lambda scale: scale * size,
        "mlp-branch": lambda output: output * size,
        "stored": lambda x: x * pick(s.rng, [size, 1 + (size - 1) * s.rng.standard_normal(x.shape)]),
    }
    step = pick(s.rng, list(kinds))
    s.change(step, kinds[step], spare=1, alone=0.5)
    return named("rope-frequency" if step == "rope" else "unknown")


FAINT = Fault(_faint)
