"""Turn a model's plain caches into quantized or rotating ones, for --kv-bits and --max-kv-size."""

from typing import Any

from cacheoracle.errors import CacheOracleError
from cacheoracle.pin.settings import Settings
from cacheoracle.reference.entries import leaves, map_leaves

KEPT_TOKENS = 4  # as mlx-lm's make_prompt_cache keeps


def limit_cache(cache: list[Any], max_size: int) -> list[Any]:
    from mlx_lm.models.cache import KVCache, RotatingKVCache

    if not any(type(entry) is KVCache for _, entry in leaves(cache)):
        raise CacheOracleError(f"--max-kv-size limits a plain KVCache, and this model has {_kinds(cache)}. Drop it.")
    return map_leaves(cache, lambda _, old: RotatingKVCache(max_size, KEPT_TOKENS) if type(old) is KVCache else old)


def quantize_cache(cache: list[Any], settings: Settings) -> None:
    """Quantize in place after a forward, as mlx-lm does. So the first forward attends to unquantized keys."""
    for number, entry in enumerate(cache):
        if not hasattr(entry, "to_quantized") or entry.offset < settings.quantized_kv_start:
            continue
        try:
            cache[number] = entry.to_quantized(group_size=settings.kv_group_size, bits=settings.kv_bits)
        except NotImplementedError:
            raise CacheOracleError(
                f"mlx-lm cannot quantize the {type(entry).__name__} of layer {number}. Drop --kv-bits."
            ) from None
        except ValueError:
            raise CacheOracleError(
                f"The keys and values of layer {number} are {entry.keys.shape[-1]} and {entry.values.shape[-1]} wide, "
                f"which groups of {settings.kv_group_size} do not divide. Change --kv-group-size, or drop --kv-bits."
            ) from None
    if not any(hasattr(entry, "bits") or hasattr(entry, "to_quantized") for entry in cache):
        raise CacheOracleError(f"--kv-bits quantizes a plain KVCache, and this model has {_kinds(cache)}. Drop it.")


def _kinds(cache: list[Any]) -> str:
    return "only " + " and ".join(sorted({type(entry).__name__ for entry in cache}))
