import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model
from tiny_models import tiny_model

from cacheoracle.pin.settings import Settings
from cacheoracle.reference.mlx.batching import run_batch
from cacheoracle.reference.session import Reference

REQUESTS, DECODED = [[5, 6, 7, 8, 9], [20, 21], [30]], [40, 41]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("llama"), dtype="float32")


def test_each_request_gets_its_own_cache_and_logits(folder):
    model, _ = load_model(folder)
    for request, dump in zip(REQUESTS, run_batch(Reference(Settings(str(folder))), REQUESTS, DECODED), strict=True):
        cache = make_prompt_cache(model)
        logits = model(mx.array([request + DECODED]), cache=cache)
        np.testing.assert_allclose(dump.tensor("logits").values(), logits[:, -3:], atol=1e-4)
        np.testing.assert_allclose(
            dump.tensor("layers.1.keys").values(), cache[1].keys[:, :, : cache[1].offset], atol=1e-4
        )


def test_the_pad_token_reaches_the_model_and_is_put_back(folder):
    reference, seen = Reference(Settings(str(folder))), []
    forward = reference.runtime.forward
    reference.runtime.forward = lambda ids, cache: seen.append(ids.tolist()) or forward(ids, cache)
    run_batch(reference, REQUESTS[:2], DECODED, pad_token=99)
    run_batch(reference, REQUESTS[:2], DECODED)
    assert [ids[1] for ids in seen if len(ids[0]) > 1] == [[20, 99, 99, 99], [20, 0, 0, 0]]
