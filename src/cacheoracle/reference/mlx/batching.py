"""Run requests together by mlx-lm's own batch generator, which MTPLX's server uses too.

It pads the prompts on the right, prefills all but their last tokens, rolls the padding to the left, and then decodes.
"""

import importlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from typing import Any

import mlx.core as mx

from cacheoracle.errors import CacheOracleError
from cacheoracle.pin.plan import steps_of
from cacheoracle.reference.cache_run import CacheRun
from cacheoracle.reference.calls import patched
from cacheoracle.reference.entries import NamedCache, leaves
from cacheoracle.reference.mlx.arrays import MxArray
from cacheoracle.reference.session import Output, Reference
from cacheoracle.tensors.dump import Dump

OWN_PAD_TOKEN = 0


def why_unbatchable(reference: Reference) -> str | None:
    if reference.settings.quantized_kv_start:
        return "The batch generator cannot quantize a cache."
    entries = [entry for _, entry in leaves(_request_cache(reference))]
    kinds = sorted({type(entry).__name__ for entry in entries if not hasattr(entry, "merge")})
    return f"The batch generator cannot merge a {' or a '.join(kinds)} with another." if kinds else None


def run_batch(
    reference: Reference, requests: Sequence[list[int]], decoded: Sequence[int], pad_token: int = OWN_PAD_TOKEN
) -> list[Dump]:
    """Return each request's cache after `decoded`, with its logits from its last token on."""
    module = importlib.import_module("mlx_lm.generate")  # the package's attribute of this name is a function
    caches = [_request_cache(reference) for _ in requests]
    names = getattr(caches[0], "names", None)

    def named(cache: list[Any]) -> list[Any]:
        return cache if names is None else NamedCache(cache, names)

    # With Metal at hand, mlx-lm 0.31 asks the default device for a memory limit that the CPU does not have.
    on_cpu = mx.default_device() == mx.cpu
    with patched(mx.metal, "is_available", lambda: False) if on_cpu else nullcontext():
        generator = module.BatchGenerator(
            lambda ids, cache: reference.forward(ids, named(cache)).logits,
            max_tokens=len(decoded),
            prefill_batch_size=len(requests),
            completion_batch_size=len(requests),
            prefill_step_size=max(steps_of(max(map(len, requests)), reference.settings.prefill_step)),
            stream=mx.default_stream(mx.default_device()),
        )
    runs = [CacheRun(reference, cache, [*request, *decoded]) for request, cache in zip(requests, caches, strict=True)]
    with closing(generator), nullcontext() if pad_token == OWN_PAD_TOKEN else _padding_with(module, pad_token):
        ids = generator.insert(
            [list(request) for request in requests],
            caches=caches,
            samplers=[_feeding(decoded) for _ in requests],
            logits_processors=[[_recording(run)] for run in runs],
        )
        running = dict(zip(ids, runs, strict=True))
        while responses := generator.next_generated():
            for response in responses:
                if response.finish_reason:
                    running.pop(response.uid).cache = named(response.prompt_cache)
    if running:
        raise CacheOracleError("The batch generator stopped before every request had finished. Please report it.")
    return [run.capture().dump() for run in runs]


def _request_cache(reference: Reference) -> list[Any]:
    """Return an empty cache for one request. MTPLX batches only the trunk, on the caches that mlx-lm makes."""
    if reference.runtime.name != "mtplx" or reference.settings.kv_bits or reference.settings.max_kv_size:
        return reference.empty_like_used()
    from mlx_lm.models.cache import make_prompt_cache

    return list(make_prompt_cache(reference.model))


def _feeding(tokens: Sequence[int]) -> Callable[[MxArray], MxArray]:
    """Return a sampler that gives these tokens. The generator asks for one more, which it never feeds."""
    queue = iter(tokens)
    return lambda logprobs: mx.array([next(queue, tokens[-1])], mx.uint32)


def _recording(run: CacheRun) -> Callable[[MxArray, MxArray], MxArray]:
    def record(context: MxArray, logits: MxArray) -> MxArray:
        run.outputs.append(Output(logits[:, None], None))
        return logits

    return record


@contextmanager
def _padding_with(module: Any, token: int) -> Iterator[None]:
    """Patch the generator's pad token, for which it has no option."""

    def pad(prompts: list[list[int]], max_length: int) -> MxArray:
        return mx.array([prompt + [token] * (max_length - len(prompt)) for prompt in prompts])

    if not hasattr(module, "_right_pad_prompts"):
        raise CacheOracleError(
            "This mlx-lm pads in an unknown way, so its pad token cannot be changed. Please report it."
        )
    with patched(module, "_right_pad_prompts", pad):
        yield
