"""Fill in the `Backend` for PyTorch."""

from typing import Any, NoReturn

import torch

from cacheoracle.errors import CacheOracleError
from cacheoracle.reference.backend import Backend
from cacheoracle.reference.torch import arrays, caches, modules
from cacheoracle.reference.torch.hooks import listening
from cacheoracle.reference.torch.probes import TorchProbes


def _refuse_cache_options(*arguments: Any) -> NoReturn:
    raise CacheOracleError("--kv-bits and --max-kv-size change mlx-lm's caches. Drop them, or use --runtime mlx-lm.")


BACKEND = Backend(
    array_name="a PyTorch tensor",
    choose_device=arrays.choose_device,
    to_bits=arrays.to_bits,
    from_bits=arrays.from_bits,
    snapshot=arrays.snapshot_array,
    join_rows=lambda pieces: torch.cat(list(pieces), dim=1),
    evaluate=lambda arrays: None,  # PyTorch is eager
    free_memory=arrays.free_memory,
    logical_state=caches.logical_state,
    limit_cache=_refuse_cache_options,
    quantize_cache=_refuse_cache_options,
    parameters=modules.parameters_of,
    cast=modules.cast,
    rope_settings=modules.rope_settings,
    listening=listening,
    probes=TorchProbes,
)
