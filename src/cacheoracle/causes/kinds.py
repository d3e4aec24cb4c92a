"""The kinds of cause. Their ids are part of the JSON contract."""

from typing import Literal, NamedTuple


class Kind(NamedTuple):
    family: str
    # "bits" changes no value by more than noise. "rows" leaves rows that belong to another history of tokens.
    changes: Literal["bits", "noise", "values", "rows"] = "values"


KINDS: dict[str, Kind] = {}


def _add(name: str, kind: Kind) -> str:
    KINDS[name] = kind
    return name


SIGNED_ZERO = _add("signed-zero", Kind("bits", "bits"))
NAN_PAYLOAD = _add("nan-payload", Kind("bits", "bits"))
SUBNORMAL_FLUSH = _add("subnormal-flush", Kind("bits", "bits"))
TRUNCATION = _add("truncation", Kind("bits"))
NARROWED = _add("narrowed", Kind("bits"))
ROUNDING_NOISE = _add("rounding-noise", Kind("bits", "noise"))
NON_FINITE = _add("non-finite", Kind("bits"))
AXIS_ORDER = _add("axis-order", Kind("layout"))
STRIDE_IGNORED = _add("stride-ignored", Kind("layout"))
HEAD_ORDER = _add("head-order", Kind("layout"))
LAYER_ORDER = _add("layer-order", Kind("layout"))
KV_SWAP = _add("kv-swap", Kind("layout"))
DUPLICATE_LAYERS = _add("duplicate-layers", Kind("layout"))
RING_ORDER = _add("ring-order", Kind("layout"))
PAGE_ORDER = _add("page-order", Kind("layout"))
ROPE_LAYOUT = _add("rope-layout", Kind("layout"))
ROPE_PAIRING = _add("rope-pairing", Kind("rotation"))
ROPE_FREQUENCY = _add("rope-frequency", Kind("rotation"))
ROPE_OFFSET = _add("rope-offset", Kind("rotation"))
ROPE_MISSING = _add("rope-missing", Kind("rotation"))
ROPE_POSITION_PRECISION = _add("rope-position-precision", Kind("rotation"))
TOKEN_MISMATCH = _add("token-mismatch", Kind("history", "rows"))
STALE_ROWS = _add("stale-rows", Kind("history", "rows"))
UNWRITTEN_ROWS = _add("unwritten-rows", Kind("history", "rows"))
METADATA = _add("metadata", Kind("history"))
QUANT_SCALES = _add("quant-scales", Kind("history"))
CAUSAL_LEAK = _add("causal-leak", Kind("upstream"))
BOUNDARY = _add("boundary", Kind("upstream"))
ROUTING_EVENT = _add("routing-event", Kind("upstream"))
ISOLATED_ROWS = _add("isolated-rows", Kind("upstream"))
UNKNOWN = _add("unknown", Kind("upstream"))

# Only `check` gives these, since they take a run of the reference to prove.
NORM_EPS = _add("norm-eps", Kind("mistake"))
NORM_GAIN = _add("norm-gain", Kind("mistake"))
NORM_FORMULA = _add("norm-formula", Kind("mistake"))
STEP_SKIPPED = _add("step-skipped", Kind("mistake"))
BIAS_DROPPED = _add("bias-dropped", Kind("mistake"))
ACTIVATION = _add("activation", Kind("mistake"))
SCALE_FACTOR = _add("scale-factor", Kind("mistake"))
SCORE_SCALE = _add("score-scale", Kind("mistake"))
SOFTCAP = _add("softcap", Kind("mistake"))
ATTENTION_MASK = _add("attention-mask", Kind("mistake"))
HEAD_MAPPING = _add("head-mapping", Kind("mistake"))
RESIDUAL_SOURCE = _add("residual-source", Kind("mistake"))
EXPERT_WEIGHTS = _add("expert-weights", Kind("mistake"))
WEIGHT_LAYOUT = _add("weight-layout", Kind("mistake"))
WEIGHT_SWAP = _add("weight-swap", Kind("mistake"))
WEIGHT_PRECISION = _add("weight-precision", Kind("mistake"))
OVERFLOW = _add("overflow", Kind("mistake"))
CONFIG_KEY = _add("config-key", Kind("mistake"))
WEIGHT_MISSING = _add("weight-missing", Kind("mistake"))
PARAMETER_CHANGE = _add("parameter-change", Kind("mistake"))
ROUTE = _add("route", Kind("mistake", "noise"))

HARMLESS = frozenset(name for name, kind in KINDS.items() if kind.changes == "bits")
SLIGHT = frozenset(name for name, kind in KINDS.items() if kind.changes in ("bits", "noise"))
OTHER_ROWS = frozenset(name for name, kind in KINDS.items() if kind.changes == "rows")
