"""Run requests together by transformers' own `generate`, with their prompts padded on the left."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers

from cacheoracle.reference.cache_run import CacheRun
from cacheoracle.reference.calls import patched
from cacheoracle.reference.entries import copy_entry, leaves, map_leaves
from cacheoracle.reference.session import Output, Reference
from cacheoracle.reference.torch.arrays import TorchTensor
from cacheoracle.reference.torch.caches import entries_of
from cacheoracle.reference.torch.runtime import inference
from cacheoracle.tensors.dump import Dump


def why_unbatchable(reference: Reference) -> str | None:
    if any(hasattr(entry, "compressed_states") for _, entry in leaves(reference.make_cache())):
        return "A request cannot be taken out of a batch of compressed attention layers."
    return None


def run_batch(
    reference: Reference, requests: Sequence[list[int]], decoded: Sequence[int], pad_token: int = 0
) -> list[Dump]:
    """Return each request's cache after `decoded`, with its logits from its last token on."""
    reference.check_tokens([*(token for request in requests for token in request), *decoded, pad_token])
    model, longest = reference.model, max(map(len, requests))
    ids = torch.tensor([[pad_token] * (longest - len(each)) + each for each in requests], device=model.device)
    mask = torch.tensor([[0] * (longest - len(each)) + [1] * len(each) for each in requests], device=model.device)
    queue = iter(decoded)

    def feed(context: TorchTensor, scores: TorchTensor) -> TorchTensor:
        """Make the next of `decoded` the likeliest token. `generate` asks for one more, which it never feeds."""
        forced = torch.zeros_like(scores)
        forced[:, next(queue, 0)] = 1
        return forced

    # The model's own settings could stop at an end-of-text token, search beams or choose another cache.
    plain = transformers.GenerationConfig(
        max_new_tokens=len(decoded) + 1, pad_token_id=pad_token, output_logits=True, return_dict_in_generate=True
    )
    with inference(reference.settings), patched(model, "generation_config", plain):
        result = model.generate(ids, attention_mask=mask, logits_processor=[feed])
    cache = entries_of(result.past_key_values, model.config.to_dict())
    logits = torch.stack(result.logits, dim=1)
    dumps = []
    for row, request in enumerate(requests):
        run = CacheRun(reference, _one_request(cache, row, longest - len(request)), [*request, *decoded])
        run.outputs.append(Output(logits[row : row + 1], None))
        dumps.append(run.capture().dump())
    return dumps


def _one_request(cache: list[Any], row: int, padding: int) -> list[Any]:
    def cut(name: str, entry: Any) -> Any:
        entry = copy_entry(entry, lambda array: array[row : row + 1] if array.ndim else array)
        layer = getattr(entry, "layer", entry)
        if getattr(layer, "keys", None) is not None:
            length = layer.get_seq_length() - padding
            layer.keys, layer.values = layer.keys[..., -length:, :], layer.values[..., -length:, :]
            layer.cumulative_length = length
        return entry

    return map_leaves(cache, cut)
