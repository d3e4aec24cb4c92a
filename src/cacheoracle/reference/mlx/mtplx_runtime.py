"""Run the installed `mtplx` package, with its loader, its MTP head, and its own snapshot and restore."""

import importlib.util
import os
from pathlib import Path
from typing import Any
from unittest.mock import patch

import mlx.core as mx

from cacheoracle.errors import CacheOracleError
from cacheoracle.files import read_json
from cacheoracle.pin.hub import has_tokenizer, read_config
from cacheoracle.pin.settings import Settings
from cacheoracle.reference.entries import NamedCache
from cacheoracle.reference.mlx.arrays import MxArray
from cacheoracle.reference.mlx.modules import final_norms, last_output
from cacheoracle.reference.prompts import encode
from cacheoracle.reference.runtimes.base import Runtime

_CONTIGUOUS = dict.fromkeys(("MTPLX_VLLM_METAL_PAGED_ATTN", "MTPLX_OWNED_ATTN_KV", "MTPLX_BLOCK_OWNED_ATTN_KV"), "0")
_PHASES = {"prefill": "prefill", "verify": "decode_verify", "decode": "ar_decode"}


class PendingHidden:
    """This holds the trunk's last hidden row. The MTP head needs the next token with it, so it runs one behind."""

    hidden: MxArray | None = None

    @property
    def state(self) -> list[MxArray | None]:
        return [self.hidden]


class Mtplx(Runtime):
    name = "mtplx"

    def __init__(self, folder: Path | None, settings: Settings) -> None:
        if importlib.util.find_spec("mtplx") is None:
            raise CacheOracleError("The runtime mtplx is not installed. Install cacheoracle with its mtplx extra.")
        if folder is None:
            raise CacheOracleError("The runtime mtplx has no built-in model. Name one with --model.")
        if settings.adapter:
            raise CacheOracleError("The runtime mtplx takes no --adapter. Fuse it into the weights first.")
        if not has_tokenizer(folder):
            raise CacheOracleError(f"{folder} has no tokenizer, and MTPLX's loader needs one even for --tokens.")
        _apply_profile(settings.profile, folder)
        from mtplx import attention_context, cache_state, runtime

        self._in_phase = attention_context.attention_phase
        self.settings, self.config, self._states = settings, read_config(folder), cache_state
        try:
            self.engine = runtime.load(folder)
        except RuntimeError as error:
            if "MTP injection failed" not in str(error):
                raise
            self.engine = runtime.load(folder, mtp=False)
        if not self.engine.mtp_enabled:
            self.notes = ["MTPLX attached no MTP head to this model, so only the trunk ran."]
        self.model = self.engine.model
        self._norms = final_norms(self.model)

    def tokenize(self, text: str, further: bool = False) -> list[int]:
        return encode(self.engine.tokenizer, text, self.settings, further)

    def make_cache(self) -> list[Any]:
        # Under these layouts MTPLX's generation loop, which loads only on macOS, keeps a prompt out of pages.
        layout = os.environ.get("MTPLX_SUSTAINED_PREFILL_LAYOUT", "") if self.settings.profile else ""
        with patch.dict(os.environ, _CONTIGUOUS if layout.startswith(("auto", "contiguous")) else {}):
            trunk = list(self.engine.make_cache())
        if not self.engine.mtp_enabled:
            return trunk
        head = list(self.engine.make_mtp_cache())
        names = [f"layers.{at}" for at in range(len(trunk))] + [f"mtp.layers.{at}" for at in range(len(head))]
        return NamedCache([*trunk, *head, PendingHidden()], [*names, "mtp"])

    def forward(self, ids: MxArray, cache: list[Any]) -> tuple[MxArray, MxArray | None]:
        with_head = isinstance(cache[-1], PendingHidden)
        split = cache.names.index("mtp.layers.0") if with_head and isinstance(cache, NamedCache) else len(cache)
        trunk, head = cache[:split], cache[split:-1]
        with self._in_phase(_PHASES[self.phase]):
            with last_output(self._norms) as seen:
                result = self.engine.forward_ar(ids, cache=trunk, return_hidden=with_head)
            logits, stream = result if with_head else (result, None)
            if with_head:
                self._extend_history(ids, stream, head, cache[-1])
        cache[: split + len(head)] = [*trunk, *head]  # MTPLX may put another object in an entry's place
        return logits, seen[0] if seen else None

    def snapshot(self, entry: Any, policy: str) -> Any:
        if policy == "raw" or isinstance(entry, PendingHidden):
            return super().snapshot(entry, policy)
        return (self._states.snapshot_cache_lazy_hybrid if policy == "lazy" else self._states.snapshot_cache)([entry])

    def restore(self, banked: Any, fresh: Any, clone: bool) -> Any:
        if not isinstance(banked, self._states.CacheSnapshot):
            return super().restore(banked, fresh, clone)
        self._states.restore_cache([fresh], banked, clone_states=clone)
        return fresh

    def _extend_history(self, ids: MxArray, stream: MxArray, head: list[Any], pending: PendingHidden) -> None:
        rows = stream if pending.hidden is None else mx.concatenate([pending.hidden, stream], axis=1)
        if paired := rows.shape[1] - 1:
            self.engine.update_mtp_cache(rows[:, :-1], ids[:, -paired:], mtp_cache=head)
        pending.hidden = mx.contiguous(rows[:, -1:])


def _apply_profile(name: str | None, folder: Path) -> None:
    """Set a profile's switches as MTPLX's server does, with the overrides of the model's own runtime contract."""
    from mtplx import profiles, runtime_options

    if name is not None:
        contract = folder / "mtplx_runtime.json"
        overrides = profiles.runtime_env_overrides_from_contract(read_json(contract) if contract.exists() else None)
        applied = dict(os.environ)
        try:
            profiles.apply_profile_env(name, environ=applied, runtime_env_overrides=overrides)
        except ValueError as error:
            raise CacheOracleError(f"The profile cannot be applied: {error}.") from None
        if replaced := [key for key, value in os.environ.items() if applied[key] != value]:
            raise CacheOracleError(
                f"The profile {name} sets {replaced[0]} to {applied[replaced[0]]}. Unset that switch."
            )
        os.environ.update(applied)
    runtime_options.refresh_env_flags()
