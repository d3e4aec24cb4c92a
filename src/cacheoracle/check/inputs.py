"""What the engine gave: its tensors, its tokens, and the precision in which it computed."""

from dataclasses import dataclass, replace
from pathlib import Path

from cacheoracle.align.load import read
from cacheoracle.align.options import ReadOptions
from cacheoracle.check.observations import narrowest_dtype
from cacheoracle.errors import CacheOracleError
from cacheoracle.pin.settings import Settings
from cacheoracle.pin.tokens import read_tokens
from cacheoracle.reference.editing.editor import adapter_for
from cacheoracle.reference.editing.exact import exact_prefill
from cacheoracle.reference.session import Reference
from cacheoracle.tensors.bits import values
from cacheoracle.tensors.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType, dtype_named, find_dtype
from cacheoracle.tensors.dump import Dump
from cacheoracle.tensors.names import STAGES

GENERATED, _TOKENS = "generated.json", "tokens.json"
_SAMPLED_TENSORS = 6


@dataclass(frozen=True)
class EngineOutput:
    dump: Dump  # it has no tensors where the engine gave only text
    generated: tuple[int, ...] | str | None = None  # its greedy continuation of the prompt


def open_native(native: Dump | Path | None, generated: str | None, options: ReadOptions) -> EngineOutput:
    if native is None:
        if generated is None:
            raise CacheOracleError("There is nothing to check. Give the engine's dump, or its text with --generated.")
        return EngineOutput(Dump("the generated text", []), generated)
    if isinstance(native, Dump):
        return EngineOutput(native, generated)
    folder = native.parent if native.name == GENERATED else native
    ids = read_tokens(folder / GENERATED, options.sequence) if (folder / GENERATED).is_file() else None
    if ids and generated is not None:
        raise CacheOracleError(f"{folder / GENERATED} and --generated both give the generated tokens. Drop one.")
    if (ids or generated) and folder.is_dir() and (folder != native or not _has_other_files(folder)):
        tokens = list(read_tokens(folder / _TOKENS, options.sequence)) if (folder / _TOKENS).is_file() else None
        return EngineOutput(Dump(str(folder), [], tokens=tokens), ids or generated)
    dump = read(native, options)
    if dump.tokens is None and native.is_file() and (native.parent / _TOKENS).is_file():
        note = f"The tokens are those of {native.parent / _TOKENS}."
        dump = replace(
            dump, tokens=list(read_tokens(native.parent / _TOKENS, options.sequence)), notes=[*dump.notes, note]
        )
    return EngineOutput(dump, ids or generated)


def _has_other_files(folder: Path) -> bool:
    texts = ".json", ".txt", ".md", ".log"
    return any(not each.name.startswith(".") and each.suffix not in texts for each in folder.iterdir())


def prefill_stage(native: Dump) -> Dump:
    """Return the dump's first stage, which is the only one that `check` runs."""
    others = [str(stage) for stage in native.stages if stage not in (None, STAGES[0])]
    if not others:
        return native
    tensors = [tensor for tensor in native.tensors if tensor.stage in (None, STAGES[0])]
    if not tensors:
        raise CacheOracleError(
            f"{native.label} has only the stages {', '.join(others)}, and `check` runs the prefill. Dump the cache "
            "after the prompt, or put it in a folder of its own with a tokens.json that lists every token so far."
        )
    note = f"Only the prefill was checked. Compare {', '.join(others)} with `cacheoracle run` and `cacheoracle diff`."
    state = {stage: entries for stage, entries in native.state.items() if stage not in others}
    return replace(native, tensors=tensors, state=state, notes=[*native.notes, note])


def require_tokens(native: Dump, settings: Settings) -> None:
    if native.tokens is None and settings.tokens is None and settings.prompt is None and settings.origin is None:
        raise CacheOracleError(
            f"{native.label} does not say which tokens the engine ran. Put their ids in a tokens.json beside its "
            "tensors, or pass --tokens or --prompt."
        )


def prompt_tokens(native: Dump, reference: Reference) -> list[int]:
    tokens = list(native.tokens or reference.tokens)
    try:
        reference.check_tokens(tokens)
    except CacheOracleError as error:
        raise CacheOracleError(f"The tokens of {native.label} do not fit the model. {error}") from None
    return tokens


def engine_dtype(native: Dump, settings: Settings, stored: str | None) -> DType:
    """Return the dtype that the engine computes in. Unless it is declared, the dump's values show it."""
    if settings.dtype:
        return dtype_named(settings.dtype)
    # A cache in 8 bits hides the dtype of the computation, and so does a dump of hashes.
    declared = None if any(each.source for each in native.tensors) else native.provenance.get("dtype")
    return shown_dtype(native) or dtype_named(declared or stored or "bfloat16")


def dtype_hidden_by_model(reference: Reference, tokens: list[int]) -> DType | None:
    """Return the weights' dtype if it is narrower than float32, and yet the model's own tensors do not show it."""
    stored = find_dtype(reference.provenance.get("dtype") or "")
    if stored is None or stored.size != 2:
        return None
    own = exact_prefill(adapter_for(reference), tokens[:2], stored, [len(tokens[:2])])
    return stored if shown_dtype(own) == FLOAT32 else None


def shown_dtype(dump: Dump) -> DType | None:
    """Return the narrowest dtype of 16 or 32 bits that some of its tensors' values fit."""
    found = set()
    floats = [each for each in dump.ordered() if each.dtype.is_float and each.source and each.size]
    for tensor in floats[:: max(len(floats) // _SAMPLED_TENSORS, 1)] + floats[:_SAMPLED_TENSORS]:
        if not (tensor.quantization and tensor.quantization.decoded_from):
            found.add(narrowest_dtype(values(next(tensor.data.chunks()), tensor.dtype)))
    return next((dtype for dtype in (BFLOAT16, FLOAT16, FLOAT32) if dtype in found), None)


def output_rows(native: Dump, reference: Reference, hidden_size: int | None, tokens: int) -> int:
    """Return how many rows of the logits or of the final hidden state the engine gives."""
    rows = 1
    for tensor in native.tensors:
        if tensor.name == "logits" and reference.vocabulary:
            if tensor.size % reference.vocabulary and not tensor.hints.shapeless:
                raise CacheOracleError(
                    f"{tensor.origin or native.label} has logits of the shape {list(tensor.shape)}, but the model's "
                    f"vocabulary has {reference.vocabulary:,} tokens. Check --model, or cut the engine's padding off."
                )
            rows = max(rows, tensor.size // reference.vocabulary)
        elif hidden_size and (tensor.name == "hidden" or "hidden_state" in tensor.name):
            rows = max(rows, tensor.size // hidden_size)
    return min(rows, tokens)
