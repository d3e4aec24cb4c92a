from functools import cache
from pathlib import Path

import pytest

PLANTED = Path(__file__).with_name("planted_runtimes.py")
TOKENS = ",".join(map(str, range(3, 15)))  # 12 tokens


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    from tiny_models import tiny_model

    return cache(lambda family: tiny_model(tmp_path_factory.mktemp(family), family, tokenizer=True))


@pytest.fixture
def invariance(cli, model_of):
    """Runs the command on a tiny model, with a planted fault if one is named."""

    def call(*arguments, family="llama", fault=None, tokens=TOKENS):
        runtime = ("--runtime", f"{PLANTED}:{fault}") if fault else ()
        return cli("invariance", *arguments, "--model", model_of(family), "--tokens", tokens, *runtime)

    return call
