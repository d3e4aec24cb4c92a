"""Random faults that no catalogue has, to test the two promises of `check` that hold for any fault.

A pass must not hide an effect above its stated bound, and a cause that is graded `exact` or `fit` must be true. Each
fault is confined to one layer and to some rows, heads or channels, so a mistake of a whole module never describes it.
"""

import functools
import json
import math
import random
import traceback
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np

from port.engine import Plant, Style
from port.mistakes import ENGINE_DTYPES
from port.model import DTYPES, Model
from port.seeded import write_model
from port.stages import STAGES, StagedEngine, draw_plan, save_tensors, write_stages
from port.trials import NO_EFFECT, relative_error

KINDS = ("llama", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3", "starcoder2")
FORMS = ("cache+logits", "cache+logits", "cache", "hidden", "logits", "stages", "stages")
AXES = ("heads", "rows", "channels")
SITES = {  # the axes of each site's value
    "projected": AXES[1:],
    "stored": AXES,
    "head-outputs": AXES,
    "attention-branch": AXES[1:],
    "activated": AXES[1:],
    "mlp-branch": AXES[1:],
}
GRADED = ("scaled", "shifted", "jittered", "mixed")  # these come in any size
DAMAGES = (*GRADED, *GRADED, "zeroed", "narrowed", "narrowed")
NARROW_DTYPES = ("float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")  # the finest comes first
NAMES = ("model.{}", "{}.rank1", "debug_{}", "out.{}.0")
TRUE_CAUSES = {"zeroed": ("unwritten-rows",), "narrowed": ("narrowed",)}
HARMLESS = ("rounding-noise", "route")
UNSTATED_BOUND = 2.5  # times a tensor's noise, where a pass states no bound
CAUGHT, FAINT, REFUSED, FALSE_PASS, FALSE_PROOF, CRASHED = OUTCOMES = (
    "caught",
    "passed within the bound",
    "refused",
    "false pass",
    "false proof",
    "crashed",
)


@dataclass(frozen=True)
class Damage:
    kind: str
    size: float  # relative to the values that it touches
    axis: str  # it touches only a part of this one
    dtype: str
    seed: int

    def touched(self, shape, axes):
        """Return a mask for a run of heads, rows or channels. A run of rows ends before the last row."""
        rng, axis = random.Random(self.seed), axes.index(self.axis)
        if shape[axis] < 2:  # one row or one head has no part, so take some of its channels
            axis = len(axes) - 1
        length = shape[axis] - (axes[axis] == "rows")
        count = rng.randint(1, max(length // 2, 1))
        start, mask = rng.randint(0, length - count), np.zeros(shape, bool)
        np.moveaxis(mask, axis, 0)[start : start + count] = True
        return mask

    def apply(self, x, axes):
        if self.kind == "narrowed":
            dtype = np.dtype(self.dtype)
            largest = float(ml_dtypes.finfo(dtype).max)
            return np.clip(x, -largest, largest).astype(dtype).astype(x.dtype)
        scale = self.size * np.sqrt(np.mean(x * x))
        changed = {
            "scaled": x * (1 + self.size),
            "shifted": x + scale,
            "jittered": x + scale * np.random.default_rng(self.seed).standard_normal(x.shape),
            "mixed": x + self.size * (np.roll(x, 1, axis=-1) - x),
            "zeroed": np.zeros_like(x),
        }[self.kind]
        return np.where(self.touched(x.shape, axes), changed, x).astype(x.dtype)

    def __str__(self):
        if self.kind == "narrowed":
            return f"narrowed to {self.dtype}"
        return f"some {self.axis} {self.kind}" + (f" by {self.size:.2g}" if self.kind in GRADED else "")


@dataclass(frozen=True)
class UnlistedFault:
    """One damage, either at a site of the computation in one layer, or to one tensor of the stored dump."""

    model: Model
    style: Style
    form: str
    plan: dict
    stage: str
    damage: Damage
    site: str | None = None
    layer: int | None = None
    tensor: str | None = None
    name: str | None = None  # what the damaged tensor is called in the dump, if it has not the usual name

    def run(self, plants, dtype):
        """Return the dump's tensors by stage and name, without any damage to the stored dump."""
        engine = StagedEngine(self.model, Style(dtype, self.style.rounds_scores, self.style.rounds_before_gain), plants)
        if self.form == "stages":
            return engine.follow(self.plan)
        if self.form.startswith("cache"):
            tensors = engine.follow({"tokens": self.plan["tokens"]})[self.stage]
            kept = ("layers",) if self.form == "cache" else ("layers", "logits")
            return {self.stage: {name: x for name, x in tensors.items() if name.startswith(kept)}}
        logits = engine.run(self.plan["tokens"])
        hidden = {f"hidden_states.{n}": steps[0] for n, steps in enumerate(engine.hidden_states)}
        return {self.stage: hidden if self.form == "hidden" else {"logits": logits}}

    def faulty(self, dtype):
        if self.site:
            changes = {self.site: lambda x, _: self.damage.apply(x, SITES[self.site])}
            plant = Plant("unlisted", changes, layers=(self.layer,), when=lambda engine: engine.stage == self.stage)
            return self.run([plant], dtype)
        stages = self.run([], dtype)
        x = stages[self.stage][self.tensor]
        damaged = self.damage.apply(x, AXES[-x.ndim :])
        stages[self.stage][self.tensor] = damaged.astype(DTYPES[dtype]).astype(x.dtype)
        return stages

    @functools.cached_property
    def effects(self):
        """Return the fault's relative L2 effect on each tensor that it changes, by stage and name.

        A fault of the computation is measured in float64, where it does not change how later steps round.
        """
        dtype = "float64" if self.site else self.style.dtype
        right, wrong = self.run([], dtype), self.faulty(dtype)
        effects = {
            (stage, name): relative_error(wrong[stage][name], x)
            for stage, tensors in right.items()
            for name, x in tensors.items()
            if name != "next_tokens"
        }
        return {key: effect for key, effect in effects.items() if effect > NO_EFFECT}

    def describe(self):
        place = f"{self.site} in layer {self.layer}" if self.site else f"the stored {self.name or self.tensor}"
        facts = f"{self.model.folder.name}, {self.style.dtype}, {self.form}"
        return f"{place} of {self.stage}: {self.damage}, effect {max(self.effects.values()):.2g}; {facts}"

    def write(self, native):
        stages = self.faulty(self.style.dtype)
        if self.name:
            stages[self.stage][self.name] = stages[self.stage].pop(self.tensor)
        if self.form == "stages":
            return write_stages(native, stages, self.plan, self.style.dtype)
        native.mkdir(parents=True)
        save_tensors(native / "dump.safetensors", stages[self.stage], self.style.dtype)
        (native / "tokens.json").write_text(json.dumps(self.plan["tokens"]))
        return native

    def bound(self, document, stage, name):
        """Return the largest effect on a tensor that this pass admits it could hide."""
        if (stated := document["coverage"]["bound"]) is not None:
            return stated
        if name.startswith("hidden_states."):
            number = int(name.partition(".")[2])
            name = "hidden" if number == self.model.arch.layers else f"layers.{number}.input"
        errors = (each for each in document["errors"] if (each.get("stage") or stage, each["tensor"]) == (stage, name))
        return UNSTATED_BOUND * max((each["noise"] for each in errors), default=0)

    def grade(self, document):
        """Return one of OUTCOMES for the JSON of `check --tolerance noise`, and what `check` said."""
        if document["verdict"] == "error":
            return REFUSED, document.get("error", "")
        said = "; ".join(f"{each['id']} [{each['proof']}] {each['params']}" for each in document["causes"])
        true = (*HARMLESS, *TRUE_CAUSES.get(self.damage.kind, ()))
        if any(each["proof"] in ("exact", "fit") and each["id"] not in true for each in document["causes"]):
            return FALSE_PROOF, said
        if document["verdict"] not in ("identical", "within-tolerance"):
            return CAUGHT, said
        for (stage, name), effect in self.effects.items():
            if effect > (bound := self.bound(document, stage, name)):
                return FALSE_PASS, f"{name} of {stage} is changed by {effect:.2g}, and the bound is {bound:.2g}"
        return FAINT, said

    def check(self, native):
        """Write the dump, run `check` on it, and grade the result."""
        import cacheoracle  # here, so that drawing faults needs no part of the package

        self.write(native)
        try:
            result = cacheoracle.check(native, model=str(self.model.folder), tolerance="noise")
        except cacheoracle.CacheOracleError as error:
            return REFUSED, str(error)
        except Exception:  # one crash must not lose the other trials
            return CRASHED, traceback.format_exc(limit=-3)
        return self.grade(json.loads(cacheoracle.render(result, "json")))


def draw_damage(rng, dtype, axes):
    """Draw a size from a quarter of one rounding up to 1, evenly on a logarithmic scale."""
    size = math.exp(rng.uniform(math.log(float(ml_dtypes.finfo(DTYPES[dtype]).eps) / 4), 0))
    narrower = NARROW_DTYPES[NARROW_DTYPES.index(dtype) + 1 :] if dtype in NARROW_DTYPES else NARROW_DTYPES
    return Damage(rng.choice(DAMAGES), size, rng.choice(axes), rng.choice(narrower), rng.getrandbits(32))


def draw_unlisted(folder: Path, seed):
    """Return a fault that changes its dump. The model is written under `folder`."""
    rng = random.Random(f"unlisted {seed}")
    kind, number, layers = rng.choice(KINDS), rng.randrange(8), rng.choice([2, 3])
    config = {"num_hidden_layers": layers} | ({"sliding_window_pattern": 2} if kind == "gemma3_text" else {})
    model = Model(write_model(folder / f"{kind}-{number}-{layers}", kind, number, **config))
    style, form = Style(rng.choice(ENGINE_DTYPES), rng.random() < 0.5, rng.random() < 0.5), rng.choice(FORMS)
    plan, is_stored = draw_plan(rng, model.arch, rng.randrange(24, 48)), rng.random() < 0.5
    while True:
        stage = rng.choice(STAGES) if form == "stages" else STAGES[0]
        drawn = functools.partial(UnlistedFault, model, style, form, plan, stage)
        if is_stored:
            tensors = drawn(None).run([], style.dtype)[stage]
            tensor = rng.choice([name for name in tensors if name != "next_tokens"])
            name = rng.choice(NAMES).format(tensor) if rng.random() < 0.25 else None
            fault = drawn(draw_damage(rng, style.dtype, AXES[-tensors[tensor].ndim :]), tensor=tensor, name=name)
        else:
            site = rng.choice(list(SITES))
            fault = drawn(draw_damage(rng, style.dtype, SITES[site]), site=site, layer=rng.randrange(layers))
        if fault.effects:
            return fault
