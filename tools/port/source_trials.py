"""Run mlx-lm with an edit in a copy of one file, and grade what `check` says of the result."""

import ast
import contextlib
import functools
import importlib
import importlib.util
import json
import re
import sys
import tempfile
import types
from pathlib import Path
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm import models, utils
from mlx_lm.models import cache as caches

from port import mlx_engine
from port.cases import SYMPTOMS, is_proven
from port.source_edits import LAYER
from port.trials import relative_error

INSTALLED = Path(models.__file__).parent
PACKAGE = "edited_models"
NAMED, LINE, MODULE, WRONG, PASSED = MARKS = ("named", "right line", "right module first", "wrong", "passed")
FLOAT32_NOISE = 1e-7  # one rounding, for a tensor on which two correct runs happen to agree


def original_source(edit):
    source = (INSTALLED / edit.file).read_text()
    for old in edit.replacements:
        if (count := source.count(old)) != 1:
            raise LookupError(f"{edit.name}: {old!r} occurs {count} times in {INSTALLED / edit.file}, not once.")
    return source


def edited_source(edit):
    return re.sub(
        "|".join(map(re.escape, edit.replacements)), lambda old: edit.replacements[old[0]], original_source(edit)
    )


def edited_statements(edit):
    """Return the lines of the edited statements in the installed file, and whether they lie in an `__init__`."""
    source, lines, in_init = original_source(edit), set(), False
    nodes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.stmt)]
    for old in edit.replacements:
        line = source.count("\n", 0, source.index(old)) + 1
        around = [node for node in nodes if node.lineno <= line <= node.end_lineno]  # the outermost comes first
        lines.update(range(around[-1].lineno, around[-1].end_lineno + 1))
        in_init |= any(isinstance(node, ast.FunctionDef) and node.name == "__init__" for node in around)
    return lines, in_init


@contextlib.contextmanager
def edited_engine(edit):
    """Make `mlx_engine.load` build its models from a second import of mlx-lm's files, in which one is edited."""

    def classes(config):
        name = utils.MODEL_REMAPPING.get(config["model_type"], config["model_type"])
        file = importlib.import_module(f"{PACKAGE}.{name}")
        return file.Model, file.ModelArgs

    load = functools.partial(utils.load_model, get_model_classes=classes)
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(mlx_engine, "load_model", load):
        Path(folder, edit.file).write_text(edited_source(edit))
        package = types.ModuleType(PACKAGE)
        package.__path__ = [folder, str(INSTALLED)]
        sys.modules.update({PACKAGE: package, f"{PACKAGE}.cache": caches})
        try:
            yield
        finally:
            for name in [name for name in sys.modules if name.partition(".")[0] == PACKAGE]:
                del sys.modules[name]


def dump(folder, dtype, tokens, native, *, with_cache, linear=mlx_engine.split_linear):
    """Write the cache and the last logits, or else every row of logits, and return the tensors."""
    model = mlx_engine.load(folder, getattr(mx, dtype))
    if with_cache:
        with mock.patch.object(mlx_engine, "split_linear", linear):
            return mlx_engine.dump(model, tokens, native)
    with (
        mock.patch.object(mx, "gather_mm", mlx_engine.widened_gather_mm),
        mock.patch.object(nn.Linear, "__call__", linear),
    ):
        logits = model(mx.array([tokens]), cache=caches.make_prompt_cache(model))
    native.mkdir(parents=True, exist_ok=True)
    mx.save_safetensors(str(native / "logits.safetensors"), {"logits": logits})
    (native / "tokens.json").write_text(json.dumps(tokens))
    return {"logits": np.array(logits.astype(mx.float32))}


def plant(edit, folder, dtype, tokens, native, *, with_cache):
    """Write the edited engine's dump. Return the edit's size and the engine's noise, where their ratio is largest."""
    run = functools.partial(dump, folder, tokens=tokens, with_cache=with_cache)
    with tempfile.TemporaryDirectory() as scratch:
        with edited_engine(edit):
            run(dtype, native=native)
            changed = run("float32", native=Path(scratch, "changed"))
        # These come last, so an edit that reached the installed model would have a size of nothing.
        exact = run("float32", native=Path(scratch, "exact"), linear=nn.Linear.__call__)
        honest = run(dtype, native=Path(scratch, "honest"))
    errors = [
        (relative_error(changed[name], array), max(relative_error(honest[name], array), FLOAT32_NOISE))
        for name, array in exact.items()
        if array.any()
    ]
    return max(errors, key=lambda pair: pair[0] / pair[1])


def is_in(suspect, module):
    """Return whether the suspect lies in this child of a layer, or for `LAYER` in the layer's own code."""
    child = suspect.module.partition(".")[0] if suspect.module else LAYER
    return child == module


def has_line(suspect, edit):
    lines, in_init = edited_statements(edit)
    if suspect.file == edit.file and suspect.line in lines:
        return True
    is_parameter = re.fullmatch(r"[\w.]+", suspect.code or "")
    return bool((in_init or is_parameter) and set(re.findall(r"\w+", suspect.code or "")) & set(edit.changes))


def grade(result, edit):
    """Return the marks that a result of `check` earns. The places of its proven causes are its first suspects."""
    if result.passed:
        return {PASSED}
    proven = [cause for cause in result.causes if is_proven(cause) and cause.id not in SYMPTOMS]
    places = result.suspects[: len(proven)]
    allowed = [is_in(place, edit.module) or (edit.module is LAYER and place.layers) for place in places]
    claims_another = any(cause.id == "unknown" for cause in result.causes)  # there is only one slip
    wrong = proven and (claims_another or not (allowed and all(allowed)))
    first = result.suspects and is_in(result.suspects[0], edit.module)
    earned = {
        NAMED: proven and first and not wrong,
        LINE: any(has_line(suspect, edit) for suspect in result.suspects),
        MODULE: first,
        WRONG: wrong,
    }
    return {mark for mark, has in earned.items() if has}


def meets_goal(counts, trials):
    return counts[NAMED] >= 0.6 * trials and counts[MODULE] >= 0.9 * trials and not counts[WRONG] + counts[PASSED]
