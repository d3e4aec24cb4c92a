"""Further tokens made from the prompt, so that no experiment needs a tokenizer or the size of the vocabulary."""

from collections.abc import Sequence
from itertools import cycle, islice

LEAST_LENGTH = 8  # room for two chunks, a changed later token and a shorter request
_SPARE_IDS = (1, 2, 3)


def repeated(tokens: Sequence[int], length: int) -> list[int]:
    """Cut or repeat the tokens to a length."""
    return list(islice(cycle(tokens), length))


def changed(tokens: Sequence[int], prompt: Sequence[int], shift: int = 1) -> list[int]:
    """Replace each token by another of the prompt. Shifts of 0, 1 and 2 disagree with each other everywhere."""
    pool = list(dict.fromkeys([*prompt, *tokens]))
    if len(pool) < len(_SPARE_IDS):
        pool = list(dict.fromkeys([*pool, *_SPARE_IDS]))
    place = {token: index for index, token in enumerate(pool)}
    return [pool[(place[token] + shift) % len(pool)] for token in tokens]


def further(prompt: Sequence[int], count: int, shift: int = 0) -> list[int]:
    """Return tokens to feed after the prompt. They are fixed, so that sampling cannot hide a difference."""
    return changed(repeated(prompt[::-1], count), prompt, shift)


def long_enough(prompt: Sequence[int]) -> list[int]:
    extra = max(0, LEAST_LENGTH - len(prompt))
    return [*prompt, *(changed([token], prompt, 1 + at)[0] for at, token in enumerate(repeated(prompt, extra)))]
