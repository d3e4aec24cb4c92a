"""Audits a conversion against the model that the settings name. MLX is imported only for a folder that it wrote."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from cacheoracle.errors import CacheOracleError
from cacheoracle.pin.hub import model_folder
from cacheoracle.pin.settings import Settings
from cacheoracle.weights.audit import audit
from cacheoracle.weights.checkpoint import Checkpoint
from cacheoracle.weights.pairs import Sanitized
from cacheoracle.weights.reading import read_checkpoint
from cacheoracle.weights.result import WeightAudit


def audit_conversion(
    path: Path, settings: Settings, accept_noise: bool = False, calibrated: bool = False
) -> WeightAudit:
    if settings.model is not None and settings.model.endswith(".gguf"):
        raise CacheOracleError(
            f"--model is the GGUF file {settings.model}, but it takes the original: a folder or a hub id. "
            "Give the GGUF file as the converted model."
        )
    if settings.adapter:
        raise CacheOracleError(
            f"The adapter {settings.adapter} is not audited. Fuse it, and give that model as --model."
        )
    converted = read_checkpoint(path)
    folder, _ = model_folder(replace(settings, tokens=None))  # with no tokens, the tokenizer is downloaded too
    if folder is None:
        raise CacheOracleError(f"Pass --model: the folder or hub id of the model that {path} was converted from.")
    if folder.resolve() == path.resolve():
        raise CacheOracleError(f"{path} is also the --model, so nothing would be compared. Give the original there.")
    return audit(converted, read_checkpoint(folder), _sanitized, accept_noise=accept_noise, calibrated=calibrated)


def _sanitized(checkpoint: Checkpoint, config: Mapping[str, Any]) -> Sanitized:
    try:
        from cacheoracle.reference.mlx.sanitize import sanitized
    except ModuleNotFoundError as error:
        raise CacheOracleError(
            f"A folder that MLX wrote is compared as mlx-lm loads it, and {error.name} is not installed. "
            "Install mlx-lm, and on Linux 'mlx[cpu]'."
        ) from None
    return sanitized(checkpoint, config)
