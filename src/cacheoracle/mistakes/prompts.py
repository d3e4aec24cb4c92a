"""Mistakes in turning the prompt into tokens. Only text can hide them, since a dump lists its tokens."""

from collections.abc import Iterator, Mapping
from typing import Any

from cacheoracle.causes import kinds
from cacheoracle.mistakes.mistake import Mistake
from cacheoracle.pin.plan import Ids


def prompt_mistakes(prompt: Ids, following: Ids, tokenizer: Any, others: Mapping[str, Ids]) -> Iterator[Mistake]:
    """Yield other prompts that the engine may have run before the `following` tokens. `others` adds some, in words."""
    prompts = dict(others) | {"drops the last token of the prompt": prompt[:-1]}
    bos, eos = (getattr(tokenizer, f"{name}_token_id", None) for name in ("bos", "eos"))
    if bos is not None and prompt[0] == bos:
        prompts |= {"leaves out the BOS token": prompt[1:], "starts with two BOS tokens": (bos, *prompt)}
    elif bos is not None:
        prompts["puts a BOS token before the prompt"] = bos, *prompt
    if eos is not None:
        prompts["puts an end-of-text token after the prompt"] = *prompt, eos
    for text, other in prompts.items():
        if other and other != prompt:
            yield Mistake(kinds.TOKEN_MISMATCH, text, prompt=(*other, *following), by_layer=False)
