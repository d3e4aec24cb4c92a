"""A loaded reference, and the steps that every run of it is made of."""

import os
import sys
import uuid
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import mlx.core as mx

from cacheoracle.errors import CacheOracleError
from cacheoracle.pin.environment import apply_switches, claim_switches, users_environment
from cacheoracle.pin.facts import checked_facts
from cacheoracle.pin.hub import model_folder
from cacheoracle.pin.plan import Plan, steps_of
from cacheoracle.pin.policies import RAW, Policies
from cacheoracle.pin.settings import DEFAULT_PROMPT, Settings
from cacheoracle.progress import progress
from cacheoracle.reference.capture import Capture, capture, groups_of
from cacheoracle.reference.mlx import modules, shaping
from cacheoracle.reference.mlx.arrays import MxArray, choose_device
from cacheoracle.reference.mlx.caches import logical_state
from cacheoracle.reference.mlx.caches.logical import Part
from cacheoracle.reference.mlx.entries import arrays_in, fork, leaves, map_leaves
from cacheoracle.reference.provenance import notes_on, provenance_of
from cacheoracle.reference.runtimes import load_runtime
from cacheoracle.tensors.dump import Dump

Bank = dict[str, Any]  # each entry's snapshot, by its name


@dataclass(frozen=True)
class Output:
    logits: MxArray  # [batch, position, token]
    hidden: MxArray | None
    rollback: str | None = None  # how `verify` went back

    @property
    def greedy(self) -> list[int]:
        """The likeliest next token of each row of the first sequence."""
        return list(mx.argmax(self.logits[0], axis=-1).tolist())


class Reference:
    """Checks the pin and loads the model. Without `evaluate`, the weights stay on disk until the first forward."""

    def __init__(self, settings: Settings, evaluate: bool = True) -> None:
        self.settings = settings
        facts = checked_facts(settings)
        apply_switches(facts["switches"])
        facts["device"] = choose_device(settings.device)
        folder, _ = model_folder(settings)
        with progress("Loading the model"), self._guard("load", "Check its files, and that the runtime supports it."):
            self.runtime = load_runtime(folder, settings)
            dtype = modules.model_dtype(self.model) if self._has_modules else None
            if settings.dtype not in (None, dtype):
                if not self._has_modules:
                    raise CacheOracleError("--dtype casts the runtime's `model`, and this runtime has none. Drop it.")
                modules.cast(self.model, str(settings.dtype))
        self._on_disk = self._has_modules
        if evaluate:
            with progress("Loading the model"):
                self._read_weights()
        self.notes = list(self.runtime.notes)
        self.config = dict(self.runtime.config)
        self.vocabulary = modules.vocabulary_size(self.model if self._has_modules else None, self.config)
        if self._has_modules and (rope := modules.rope_settings(self.runtime.layers)):
            self.config["cacheoracle_rope"] = rope
        self.provenance = provenance_of(settings, facts, settings.dtype or dtype)

    @property
    def model(self) -> Any:
        return self.runtime.model

    @cached_property
    def tokens(self) -> list[int]:
        given = self.settings.tokens
        return list(given) if given is not None else self.tokenize(self.settings.prompt or DEFAULT_PROMPT)

    def tokenize(self, text: str, further: bool = False) -> list[int]:
        with self._guard("tokenize the prompt for", "Check its tokenizer files, or pass --tokens."):
            tokens = [int(token) for token in self.runtime.tokenize(text, further)]
        if not tokens:
            raise CacheOracleError(f"The text {text!r:.60} gives no token. Give a longer one.")
        return tokens

    def check_tokens(self, ids: Sequence[int]) -> None:
        """MLX does not check an index: it would read past the embedding table without a word."""
        for token in ids:
            if token < 0 or (self.vocabulary is not None and token >= self.vocabulary):
                raise CacheOracleError(
                    f"The token id {token} is outside this model's vocabulary of {self.vocabulary}. "
                    "Check that the ids come from its own tokenizer."
                )

    def make_cache(self) -> list[Any]:
        with self._guard("make a cache for"):
            cache = self.runtime.make_cache()
        if not isinstance(cache, list) or not cache:
            raise CacheOracleError(f"The runtime's make_cache gave {cache!r:.60}. Return a list with an entry a layer.")
        return shaping.limited(cache, self.settings.max_kv_size) if self.settings.max_kv_size else cache

    def forward(
        self, ids: Sequence[int] | MxArray, cache: list[Any], every_row: bool = False, phase: str | None = None
    ) -> Output:
        """One evaluated forward. The output holds the last row, or every row."""
        logits, hidden = self._advance(ids, cache, phase)
        if not every_row:  # copies, so that the other rows are freed
            logits, hidden = (None if rows is None else mx.contiguous(rows[:, -1:]) for rows in (logits, hidden))
        self._evaluate(cache, logits, hidden)
        return Output(logits, hidden)

    def prefill(self, ids: Sequence[int], cache: list[Any], step: int | Sequence[int] | None = None) -> Output:
        """Forwards of `step` tokens (by default as the settings say), or of each of these lengths."""
        steps = step if isinstance(step, Sequence) else steps_of(len(ids), step or self.settings.prefill_step)
        start = 0
        with progress("Prefilling", len(ids) if steps[1:] else None) as advance:
            for length in steps[:-1]:
                self._advance(ids[start : start + length], cache, "prefill")
                self._evaluate(cache)
                start += length
                advance(length)
            return self.forward(ids[start:], cache, phase="prefill")

    def verify(self, drafts: Sequence[int], accepted: int, cache: list[Any], rollback: str | None = None) -> Output:
        """One forward of all the drafts, after which the cache goes back to the first `accepted` of them.

        It is trimmed where every entry can be. Otherwise it is put back as it was, and the accepted ones are replayed.
        """
        before = fork(cache)
        output = self.forward(drafts, cache, every_row=True, phase="verify")
        rejected = len(drafts) - accepted
        with self._guard("trim the cache of"):
            trimmed = not rejected or (rollback != "replay" and self.runtime.trim(cache, rejected))
        if not trimmed:
            if rollback == "trim":
                raise CacheOracleError("The plan rolls back by trim, which this cache cannot do. Make it replay.")
            cache[:] = before
            if accepted:
                self.forward(drafts[:accepted], cache, phase="verify")
        return Output(output.logits, output.hidden, rollback or ("trim" if trimmed else "replay"))

    def bank(self, cache: list[Any], policies: Policies | None = None) -> Bank:
        policies = policies or self.settings.bank_policy
        with self._guard("snapshot the cache of"):
            return {
                name: self.runtime.snapshot(entry, policies.of(groups_of(name, live)))
                for name, entry in leaves(cache)
                if (live := logical_state(entry)).parts
            }

    def restore(self, bank: Bank, clone: bool | None = None) -> list[Any]:
        cloning = self.settings.restore == "clone" if clone is None else clone
        with self._guard("restore the cache of"):
            return map_leaves(
                self.empty_like_used(),
                lambda name, fresh: self.runtime.restore(bank[name], fresh, cloning) if name in bank else fresh,
            )

    def empty_like_used(self) -> list[Any]:
        """An empty cache of the classes that one has after a forward."""
        cache = self.make_cache()
        if self.settings.kv_bits:
            shaping.quantize(cache, self.settings)
        return cache

    def capture(
        self,
        cache: list[Any],
        stage: str | None,
        output: Output | None = None,
        policies: Policies | None = None,
        layers: Collection[int] = (),
        final: bool = False,
    ) -> Capture:
        policies = policies or self.settings.policy
        fresh = {} if policies == RAW else dict(leaves(self.empty_like_used()))

        def hold(name: str, entry: Any, policy: str) -> Any:
            return self.runtime.restore(self.runtime.snapshot(entry, policy), fresh.get(name), False)

        with self._guard("snapshot the cache of"):
            taken = capture(cache, policies, stage, layers, hold, final)
        if output is not None:
            taken.add("logits", Part(output.logits))
            if output.hidden is None:
                taken.notes.append("The runtime gives no final hidden state for this model, so none was captured.")
            else:
                taken.add("hidden", Part(output.hidden))
        return taken

    def dump(self, captures: Sequence[Capture], plan: Plan | None = None) -> Dump:
        tensors = [tensor for taken in captures for tensor in taken.tensors]
        notes = [*notes_on(self.settings, tensors), *self.notes, *(note for taken in captures for note in taken.notes)]
        return Dump(
            "the reference",
            tensors,
            "model",
            {taken.stage: taken.state for taken in captures},
            list(plan.tokens) if plan else self.tokens,
            self.config,
            dict(self.provenance),
            plan.to_json() if plan else None,
            uuid.uuid4().hex,
            notes=list(dict.fromkeys(notes)),
        )

    @property
    def _has_modules(self) -> bool:
        return hasattr(self.model, "named_modules")

    def _read_weights(self) -> None:
        if self._on_disk:
            with self._guard("load", "Check its files."):
                mx.eval(self.model.parameters())
            self._on_disk = False

    def _advance(
        self, ids: Sequence[int] | MxArray, cache: list[Any], phase: str | None
    ) -> tuple[MxArray, MxArray | None]:
        batch: MxArray = ids if isinstance(ids, mx.array) else mx.array([list(ids)], mx.int32)
        self.check_tokens(batch.flatten().tolist())
        self._read_weights()
        self.runtime.phase = phase or ("decode" if batch.shape[1] == 1 else "prefill")
        with self._guard("run"):
            result = self.runtime.forward(batch, cache)
        logits, hidden = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
        if not isinstance(logits, mx.array) or logits.ndim != 3 or logits.shape[:2] != batch.shape:
            raise CacheOracleError(
                f"The runtime's forward gave {getattr(logits, 'shape', type(logits).__name__)} for ids of shape "
                f"{batch.shape}. Return the logits as an MLX array [batch, position, token], with every row."
            )
        if self.settings.kv_bits:
            shaping.quantize(cache, self.settings)
        return logits, hidden

    def _evaluate(self, cache: list[Any], *outputs: MxArray | None) -> None:
        with self._guard("run"):
            mx.eval(list(arrays_in([outputs, cache])))

    @contextmanager
    def _guard(self, action: str, advice: str = "CACHEORACLE_DEBUG=1 shows the traceback.") -> Iterator[None]:
        """Around a runtime's code: its failures become our errors, and what it prints stays out of our stdout."""
        environment = users_environment()
        try:
            with redirect_stdout(sys.stderr):
                yield
        except (CacheOracleError, MemoryError):
            raise
        except Exception as error:
            if isinstance(error, ModuleNotFoundError) and error.name == "mlx_lm":
                raise
            reason = " ".join(str(error).split())[:300].rstrip(".")
            if "gather_mm" in reason.lower().replace("gathermm", "gather_mm") and "float32" in reason:
                advice = "On the CPU, experts that are not quantized need --dtype float32."
            model = self.settings.model or "the built-in model"
            failure = CacheOracleError(
                f"{self.settings.runtime} could not {action} {model} ({type(error).__name__}: {reason}). {advice}"
            )
            if os.environ.get("CACHEORACLE_DEBUG"):
                import traceback

                traceback.print_exception(error)
            raise failure from error
        finally:
            claim_switches(environment)
