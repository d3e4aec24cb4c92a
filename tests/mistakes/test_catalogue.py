from contextlib import nullcontext, suppress

import gguf
import mlx.core as mx
import numpy as np
import pytest
from tiny_models import tiny_model

from cacheoracle.causes.kinds import KINDS
from cacheoracle.diagnose.token_fit import TokenFit, TokenSetup
from cacheoracle.mistakes.catalogue import catalogue
from cacheoracle.mistakes.formats import FORMATS, in_blocks
from cacheoracle.mistakes.mistake import Model
from cacheoracle.pin.plan import Plan
from cacheoracle.pin.settings import Settings
from cacheoracle.reference.editing.editor import CannotRun, Editor, adapter_for
from cacheoracle.reference.editing.run import Run
from cacheoracle.reference.session import Reference
from cacheoracle.tensors.config import ModelConfig
from cacheoracle.tensors.dtypes import BFLOAT16

WEIGHTS = np.random.default_rng(0).normal(size=(24, 128)).astype(np.float32)


def catalogue_of(folder):
    reference = Reference(Settings(model=str(folder)))
    editor, config = Editor(adapter_for(reference), Plan(tuple(range(3, 123, 6)), (20,))), reference.runtime.config
    model = Model(editor.structure, ModelConfig(config), config, editor.adapter.with_config, 20, BFLOAT16, 7)
    return editor, catalogue(model)


@pytest.mark.parametrize("family", ["gemma3_text", pytest.param("qwen3_moe", marks=pytest.mark.slow)])
def test_every_mistake_runs_has_a_known_cause_and_changes_the_logits(tmp_path, family):
    editor, mistakes = catalogue_of(tiny_model(tmp_path, family, attention_bias=True))
    plain, unchanged = editor.run(Run()).arrays[0, "logits"], []
    for each in mistakes:
        run = each.made_in(Run())
        with suppress(CannotRun) if each.config else nullcontext():  # a default may not suit a tiny model
            if np.array_equal(editor.run(run).arrays[0, "logits"], plain):
                unchanged.append(each)
    assert {each.id for each in mistakes} <= set(KINDS)
    assert len({(each.description, tuple(each.layers)) for each in mistakes}) == len(mistakes) > 150
    # The last row of the logits cannot show a key that is never read, nor a mask that only earlier rows have.
    assert {each.id for each in unchanged} <= {"attention-mask", "config-key"}
    assert len(unchanged) < 4


def test_for_text_alone_a_missing_mask_reads_the_prompt_ahead_but_no_generated_token(tmp_path):
    editor, mistakes = catalogue_of(tiny_model(tmp_path))
    no_mask = next(each for each in mistakes if each.text.startswith("has no attention mask, so"))

    def logits(mistake, last):
        tokens = (*editor.plan.tokens[:-1], last)
        setup = TokenSetup(Editor(editor.adapter, Plan(tokens, (20,))), {0: [*tokens[-5:], 0]}, BFLOAT16)
        return TokenFit(setup)._logits(mistake)

    np.testing.assert_array_equal(logits(no_mask, 1)[:-1], logits(no_mask, 2)[:-1])
    assert not np.allclose(logits(no_mask, 1)[0], logits(None, 1)[0], atol=1e-3)


def test_mistakes_follow_from_what_the_model_has(tmp_path):
    plain = {each.id for each in catalogue_of(tiny_model(tmp_path / "llama"))[1]}
    extra = {"attention_bias": True, "num_key_value_heads": 1}
    other = {each.id for each in catalogue_of(tiny_model(tmp_path / "other", **extra))[1]}
    assert (other - plain, plain - other) == ({"bias-dropped"}, {"head-mapping"})


@pytest.mark.parametrize("name", [name for name in FORMATS if name.startswith("Q")])
def test_ggml_formats_quantize_as_gguf_does(name):
    kind, (block, quantize) = gguf.GGMLQuantizationType[name], FORMATS[name]
    wanted = gguf.dequantize(gguf.quantize(WEIGHTS, kind), kind)
    np.testing.assert_allclose(in_blocks(quantize, block, WEIGHTS), wanted, atol=1e-6)


@pytest.mark.cpu
@pytest.mark.parametrize(("bits", "size"), [(8, 64), (4, 64), (4, 32)])
def test_affine_formats_quantize_as_mlx_does(bits, size):
    block, quantize = FORMATS[f"{bits} bits in affine groups of {size}"]
    wanted = mx.dequantize(*mx.quantize(mx.array(WEIGHTS), size, bits), group_size=size, bits=bits)
    np.testing.assert_allclose(in_blocks(quantize, block, WEIGHTS), np.array(wanted), atol=1e-5)
