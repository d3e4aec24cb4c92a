"""Turn text into token ids, with or without the model's chat template."""

import re
import sys
from contextlib import nullcontext
from datetime import datetime
from types import SimpleNamespace
from typing import Any

from cacheoracle.errors import CacheOracleError
from cacheoracle.pin.settings import Settings
from cacheoracle.reference.calls import patched

# Templates that ask for the date get this one. Llama 3 falls back on it too.
FROZEN_CLOCK = datetime(2024, 7, 26)
_REPLY = "cacheoracle-reply"


class ByteTokenizer:
    """The built-in model's tokenizer gives a token for each byte of UTF-8."""

    chat_template = "<|role|>\ncontent\n"

    def decode(self, ids: list[int]) -> str:
        return bytes(ids).decode(errors="replace")

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return list(text.encode(errors="surrogateescape"))

    def apply_chat_template(self, messages: list[dict[str, str]], **options: Any) -> str:
        return "".join(f"<|{message['role']}|>\n{message['content']}\n" for message in messages) + "<|assistant|>\n"


def encode(tokenizer: Any, text: str, settings: Settings, further: bool = False) -> list[int]:
    has_template = bool(getattr(tokenizer, "has_chat_template", False) or getattr(tokenizer, "chat_template", None))
    if not has_template and (settings.chat_template or settings.template_args):
        raise CacheOracleError("This model has no chat template. Pass --no-chat-template, and no template arguments.")
    if not has_template or settings.chat_template is False:
        return list(tokenizer.encode(text, add_special_tokens=not further))

    _check_arguments(tokenizer, settings)
    earlier = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": _REPLY}] if further else []
    templates = sys.modules.get("transformers.utils.chat_template_utils")  # its strftime_now reads the clock
    with patched(templates, "datetime", SimpleNamespace(now=lambda: FROZEN_CLOCK)) if templates else nullcontext():
        rendered = tokenizer.apply_chat_template(
            [*earlier, {"role": "user", "content": text}],
            **{"add_generation_prompt": True, **settings.template_args, "tokenize": False},
        )
    # A further turn is what the template puts after a reply. Either way it has written the special tokens itself.
    return list(tokenizer.encode(rendered.split(_REPLY, 1)[-1] if further else rendered, add_special_tokens=False))


def _check_arguments(tokenizer: Any, settings: Settings) -> None:
    """Refuse an argument that the template does not know. It would be ignored, and pin the wrong prompt."""
    template = getattr(tokenizer, "chat_template", None)
    if getattr(tokenizer, "_chat_template", None) or not isinstance(template, str):
        return  # a template written in Python
    known = {*re.findall(r"\w+", template), "add_generation_prompt", "continue_final_message"}
    if "thinking" in known:
        known.add("enable_thinking")  # mlx-lm renames it
    for name in settings.template_args:
        if name not in known:
            raise CacheOracleError(f"This model's chat template has no use for {name}. Correct or drop that argument.")
