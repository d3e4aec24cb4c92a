"""Compares the vocabularies, the special tokens and the chat templates of two checkpoints."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cacheoracle.errors import CacheOracleError
from cacheoracle.files import read_text
from cacheoracle.tensors.config import ModelConfig
from cacheoracle.weights.checkpoint import Checkpoint
from cacheoracle.weights.reading import optional_json
from cacheoracle.weights.settings import ComparedSetting

_NORMAL_TOKEN = 1
_GGUF_DEFAULT_IDS = {"llama": {"bos": 1, "eos": 2}, "gpt2": {"bos": 11, "eos": 11}}


@dataclass(frozen=True)
class Vocabulary:
    tokens: dict[int, str]
    merges: list[str] | None = None  # None where tokens are merged by their scores
    special: set[int] = field(default_factory=set)  # these are matched whole, before any merge
    ids: dict[str, set[int]] = field(default_factory=dict)  # for "bos" and "eos", each id that some file gives
    adds_bos: set[bool] = field(default_factory=set)  # each answer that some file gives
    template: str | None = None


def read_vocabulary(checkpoint: Checkpoint) -> Vocabulary:
    try:
        return _of_gguf(checkpoint.settings) if checkpoint.kind == "gguf" else _of_folder(checkpoint)
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise CacheOracleError(
            f"The tokenizer of {checkpoint.path} is malformed ({type(error).__name__}: {error!s:.100}). "
            "Restore the model's own tokenizer files."
        ) from None


def tokenizer_settings(found: Vocabulary, wanted: Vocabulary, is_gguf: bool) -> Iterator[ComparedSetting]:
    for role, ids in wanted.ids.items():
        own = found.ids.get(role, set())
        if ids and (found.tokens or not is_gguf) and (own or role == "eos"):
            # A GGUF file has room for one id, and llama.cpp finds other stop tokens by their text.
            agrees = own and own <= ids if is_gguf or not found.tokens else own and ids <= own
            listed = [sorted(each)[0] if len(each) == 1 else sorted(each) or None for each in (ids, own)]
            yield ComparedSetting(f"{role}_token_id", listed[0], listed[not agrees], "the converted one", bool(own))
    if not (wanted.tokens and found.tokens):
        return
    # The converter writes the spaces of added tokens as spaces.
    differing = (at for at, text in wanted.tokens.items() if found.tokens.get(at) not in (text, text.replace("▁", " ")))
    at = min(differing, default=None)
    yield _entry("vocab", at, wanted.tokens, found.tokens)
    if wanted.merges and found.merges is not None:
        pairs = enumerate(itertools.zip_longest(wanted.merges, found.merges))
        at = next((at for at, (a, b) in pairs if a != b), None)
        yield _entry("merges", at, dict(enumerate(wanted.merges)), dict(enumerate(found.merges)))
    if plain := sorted(wanted.special - found.special):
        # From a SentencePiece model, llama.cpp's converter takes only the marks that tokenizer_config.json has.
        key, text = f"added_tokens.{plain[0]}", wanted.tokens.get(plain[0])
        yield ComparedSetting(key, f"special: {text}", "ordinary", "the converted one", binding=bool(found.merges))
    if wanted.adds_bos and found.adds_bos:
        own_answer = min(found.adds_bos & wanted.adds_bos or found.adds_bos)
        answer = own_answer if own_answer in wanted.adds_bos else not own_answer
        yield ComparedSetting("add_bos_token", answer, own_answer, "the converted one")
    if wanted.template or found.template:
        a, b = ((each.template or "").strip() for each in (wanted, found))
        shared = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(a, b, strict=False)))
        start = max(shared - 20, 0)
        shown = [f"…{text[start : start + 50]}" if start else text[:50] or None for text in (a, b)]
        yield ComparedSetting("chat_template", shown[0], shown[1], "the converted one", bool(b), binding=bool(a))


def _entry(key: str, at: int | None, wanted: Mapping[int, str], found: Mapping[int, str]) -> ComparedSetting:
    """Return the first entry that differs, or a setting that agrees."""
    if at is None:
        return ComparedSetting(key, None, None, "the converted one")
    return ComparedSetting(f"{key}.{at}", wanted.get(at), found.get(at), "the converted one", at in found)


def _of_gguf(settings: Mapping[str, Any]) -> Vocabulary:
    own = {key.removeprefix("tokenizer.ggml."): value for key, value in settings.items()}
    defaults = _GGUF_DEFAULT_IDS.get(own.get("model", ""), {})
    return Vocabulary(
        dict(enumerate(own.get("tokens", []))),
        list(own.get("merges", [])) if own.get("model") == "gpt2" else None,
        {at for at, kind in enumerate(own.get("token_type", [])) if kind != _NORMAL_TOKEN},
        {role: _ids([own.get(f"{role}_token_id", defaults.get(role))]) for role in ("bos", "eos")},
        {bool(own["add_bos_token"])} if "add_bos_token" in own else set(),
        str(own.get("tokenizer.chat_template", "")).replace("\r\n", "\n"),
    )


def _of_folder(checkpoint: Checkpoint) -> Vocabulary:
    folder = checkpoint.path if checkpoint.path.is_dir() else checkpoint.path.parent
    tokenizer, config, generation = (
        optional_json(folder / f"{name}.json") for name in ("tokenizer", "tokenizer_config", "generation_config")
    )
    model = tokenizer.get("model", {})
    listed = model.get("vocab") or optional_json(folder / "vocab.json") or _sentence_pieces(folder / "tokenizer.model")
    if isinstance(listed, list):  # a unigram model lists each token with its score
        listed = {entry[0]: at for at, entry in enumerate(listed)}
    added = [{**entry, "id": int(at)} for at, entry in config.get("added_tokens_decoder", {}).items()]
    added = [*added, *tokenizer.get("added_tokens", [])] if listed else []
    by_text = {**listed, **{entry["content"]: entry["id"] for entry in added}}
    ids = {}
    for role in ("bos", "eos"):
        token = config.get(f"{role}_token")
        named = by_text.get(token["content"] if isinstance(token, dict) else token)
        tables = (checkpoint.settings, ModelConfig(checkpoint.settings).table, generation)
        ids[role] = _ids([named, *(table.get(f"{role}_token_id") for table in tables)])
    return Vocabulary(
        {int(at): str(text) for text, at in by_text.items()},
        [_merge(each) for each in model["merges"]] if "merges" in model else None,
        {entry["id"] for entry in added if entry.get("special")},
        ids,
        _adds_bos(tokenizer, config),
        _template(folder, config),
    )


def _merge(entry: str | list[str]) -> str:
    """Write a merge as GGUF does, where a space inside a part becomes its byte-level character."""
    return entry if isinstance(entry, str) else " ".join(part.replace(" ", "Ġ") for part in entry)


def _ids(stated: Sequence[Any]) -> set[int]:
    listed = (at for each in stated for at in (each if isinstance(each, list) else [each]))
    return {at for at in listed if type(at) is int and at >= 0}


def _adds_bos(tokenizer: Mapping[str, Any], config: Mapping[str, Any]) -> set[bool]:
    answers = {config["add_bos_token"]} if isinstance(config.get("add_bos_token"), bool) else set()
    if processor := tokenizer.get("post_processor"):
        templates = [each["single"] for each in processor.get("processors", [processor]) if each.get("single")]
        answers.add(any("SpecialToken" in template[0] for template in templates))
    return answers


def _template(folder: Path, config: Mapping[str, Any]) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return read_text(path).replace("\r\n", "\n")
    template = optional_json(folder / "chat_template.json").get("chat_template") or config.get("chat_template")
    if isinstance(template, list):
        template = next((each["template"] for each in template if each["name"] == "default"), None)
    return None if template is None else str(template).replace("\r\n", "\n")


def _sentence_pieces(path: Path) -> dict[str, int]:
    """Return the tokens of a SentencePiece model, or none where its package is not installed."""
    if not path.exists():
        return {}
    try:
        from sentencepiece import SentencePieceProcessor
    except ImportError:
        return {}
    model = SentencePieceProcessor(model_file=str(path))
    return {model.id_to_piece(at): at for at in range(model.vocab_size())}
