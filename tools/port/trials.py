"""One seeded trial: a model, a style of engine, planted mistakes, and the dump that results."""

import functools
import itertools
import json
import random
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from port.cases import Answer, write_case
from port.engine import Engine, Plant, Style, in_decode
from port.mistakes import ENGINE_DTYPES, MISTAKES, UNKNOWN
from port.model import DTYPES, Architecture, Model
from port.seeded import KINDS, LARGE_SCORES, OUTLIERS, seeded_config, write_model

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "The ferry left the harbour at six, an hour before the storm. Nobody on board had read the forecast, and the "
    "captain was busy with a broken radio. To bake bread, mix 500 grams of flour with water, salt and yeast, and let "
    "the dough rest overnight. def mean(values): return sum(values) / len(values) is a short Python function. In "
    "1969 two astronauts walked on the Moon while a third stayed in orbit. Why do leaves turn red in autumn? As the "
    "days grow shorter, the tree stops making chlorophyll, and other pigments begin to show. "
)
FORMS = ("cache+logits", "cache", "hidden", "logits", "last-logits", "generated")
FORM_WEIGHTS = (8, 3, 3, 2, 1, 2)
NO_EFFECT = 1e-9  # float64's own rounding stays below this


class SeededModels:
    def __init__(self, folder):
        self.folder = folder

    def draw(self, rng, mistakes, seed):
        kinds = [kind for kind in (*KINDS, OUTLIERS, LARGE_SCORES) if all(kind in it.models for it in mistakes)]
        for _ in range(200 if kinds else 0):
            kind, number = rng.choice(kinds if mistakes else kinds[:-1]), 4 * seed + rng.randrange(8)
            if all(it.needs(Architecture(seeded_config(kind, number))) for it in mistakes):
                folder = self.folder / f"{kind}-{number}"
                return Model(folder if folder.exists() else write_model(folder, kind, number))
        return None

    def tokens(self, rng, model, count):
        return rng.choices(range(model.arch.config["vocab_size"]), k=count)

    def location(self, model):
        return model.folder


class RealModel:
    def __init__(self):
        from huggingface_hub import snapshot_download
        from tokenizers import Tokenizer

        self.model = Model(snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.safetensors", "*.txt"]))
        self.text = Tokenizer.from_file(str(self.model.folder / "tokenizer.json")).encode(TEXT * 5).ids

    def draw(self, rng, mistakes, seed):
        fits = all(it.needs(self.model.arch) and LARGE_SCORES not in it.models for it in mistakes)
        return self.model if fits else None

    def tokens(self, rng, model, count):
        return self.text[rng.randrange(100) :][:count]

    def location(self, model):
        return SMOLLM2


def relative_error(array, exact):
    error = np.linalg.norm(array - exact) / np.linalg.norm(exact)
    return float(error) if np.isfinite(error) else np.inf


def differ(tensors, others):
    return any(relative_error(tensors[name], array) > NO_EFFECT for name, array in others.items())


@dataclass(frozen=True)
class Trial:
    model: Model
    location: Path | str
    style: Style
    form: str
    tokens: list[int]
    decoded: int  # how many of the tokens follow the prefill; or how many are generated
    plants: tuple[Plant, ...]

    def generate(self, plants):
        return Engine(self.model, self.style, plants).generate(self.tokens, self.decoded)

    @functools.cached_property
    def generated(self):
        return self.generate(self.plants)

    def tensors(self, plants, dtype):
        """Return the dump's tensors. For generated tokens, return the logits that chose them."""
        engine = Engine(self.model, replace(self.style, dtype=dtype), plants)
        if self.form == "generated":
            return {"logits": engine.run(self.tokens + self.generated[:-1], self.decoded - 1)[-self.decoded :]}
        logits = engine.run(self.tokens, self.decoded)
        if self.form == "hidden":
            return {f"hidden_states.{n}": np.concatenate(rows) for n, rows in enumerate(engine.hidden_states)}
        found = {} if self.form == "cache" else {"logits": logits if self.form == "logits" else logits[-1:]}
        if self.form.startswith("cache"):
            found |= {f"layers.{n}.keys": rows for n, rows in engine.keys.items()}
            found |= {f"layers.{n}.values": rows for n, rows in engine.values.items()}
        return found

    @functools.cached_property
    def exact(self):
        return self.tensors(self.plants, "float64")

    def shows_beside(self, plants):
        """Tell whether the dump would be another with these plants in place of its own."""
        if not differ(self.exact, self.tensors(plants, "float64")):
            return False
        if self.form == "generated":
            return self.generate(plants) != self.generated
        ours, others = (self.tensors(each, self.style.dtype) for each in (self.plants, plants))
        return any(not np.array_equal(ours[name], others[name], equal_nan=True) for name in ours)

    def size(self):
        """Return the mistakes' effect and the honest noise, as relative L2, in the tensor where they differ most."""
        exact, honest = self.tensors((), "float64"), self.tensors((), self.style.dtype)
        floor = float(np.finfo(np.float32).eps)
        sizes = [(relative_error(self.exact[n], x), max(relative_error(honest[n], x), floor)) for n, x in exact.items()]
        return max(sizes, key=lambda size: size[0] / size[1])

    def answer(self, plant):
        mistake, arch = MISTAKES[plant.name], self.model.arch
        causes = mistake.causes + (() if self.form.startswith("cache") else mistake.without_keys)
        if not mistake.by_layer:
            return Answer(causes, plant.params)
        layers = plant.layers or tuple(range(arch.layers))
        if len(layers) == 1:
            return Answer(causes, plant.params | {"layer": layers[0]}, layers)
        # A mistake in several layers can show in just one, so that naming that layer is right too.
        others = tuple(each for each in self.plants if each is not plant)
        without = self.tensors(others, "float64")
        shown = (n for n in layers if differ(self.tensors((*others, replace(plant, layers=(n,))), "float64"), without))
        return Answer(causes, plant.params, tuple(itertools.islice(shown, 2)))

    @functools.cached_property
    def answers(self):
        return [self.answer(plant) for plant in self.plants]

    def describe(self):
        planted = [f"{it.name} {it.params} in layers {list(it.layers or []) or 'all'}" for it in self.plants]
        model = Path(self.location).name
        return f"{' and '.join(planted) or 'correct'}; {model}, {self.style.dtype}, {self.form}, {self.decoded} decoded"

    def write(self, folder, **facts):
        native = folder / "native"
        native.mkdir(parents=True)
        (native / "tokens.json").write_text(json.dumps(self.tokens))
        if self.form == "generated":
            (native / "generated.json").write_text(json.dumps(self.generated))
        else:
            tensors, dtype = self.tensors(self.plants, self.style.dtype), DTYPES[self.style.dtype]
            stored = {name: np.ascontiguousarray(array[None], dtype) for name, array in tensors.items()}
            save_file(stored, native / "dump.safetensors")
        text_alone = self.form == "generated"
        write_case(folder, self.location, self.answers, text_alone=text_alone, planted=self.describe(), **facts)
        return native


def draw_plant(rng, name, arch):
    changes, everywhere = MISTAKES[name].draw(rng, arch), range(arch.layers)
    scopes = [None, None, (rng.randrange(arch.layers),)]
    if arch.windowed:
        sliding = rng.choice([True, False])
        scopes += [tuple(n for n in everywhere if bool(arch.window(n)) == sliding)] * 2
    plant = Plant(name, changes, changes.pop("params", {}), rng.choice(scopes) if MISTAKES[name].by_layer else None)
    return replace(plant, when=in_decode) if MISTAKES[name].decode_only else plant


def draw_trial(models, names, seed, number=0):
    """Return a trial whose dump each mistake changes, or None if the models offer no place for the mistakes."""
    rng, mistakes = random.Random(f"{names} {seed} {number}"), [MISTAKES[name] for name in names]
    dtypes = [dtype for dtype in ENGINE_DTYPES if all(dtype in mistake.dtypes for mistake in mistakes)]
    for _ in range(40 if dtypes else 0):
        if (model := models.draw(rng, mistakes, seed)) is None:
            return None
        style = Style(rng.choice(dtypes), rng.random() < 0.5, rng.random() < 0.5)
        (form,) = rng.choices(FORMS, FORM_WEIGHTS)
        count = max([12 if form == "generated" else rng.randrange(36, 65), *(it.tokens for it in mistakes)])
        decodes = any(it.decode_only for it in mistakes) or rng.random() < 0.2
        decoded = 48 if form == "generated" else rng.randrange(8, 20) if decodes else 0
        plants = tuple(draw_plant(rng, name, model.arch) for name in names)
        trial = Trial(model, models.location(model), style, form, models.tokens(rng, model, count), decoded, plants)
        if all(trial.shows_beside(tuple(it for it in plants if it is not plant)) for plant in plants):
            return trial
    return None


def draw_pair(models, seed, number):
    """Return a trial with two mistakes of different causes, each of which has one right id."""
    rng = random.Random(f"pair {seed} {number}")
    names = [name for name, it in MISTAKES.items() if len(it.causes) == 1 and it.causes != (UNKNOWN,)]
    while True:
        pair = tuple(rng.sample(names, 2))
        if len({MISTAKES[name].causes[0].split("-")[0] for name in pair}) == 2 and (
            trial := draw_trial(models, pair, seed, number)
        ):
            return trial
