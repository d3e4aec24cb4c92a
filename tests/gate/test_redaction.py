from pathlib import Path

import pytest

from cacheoracle.gate.redaction import Redactor

ENVIRONMENT = {
    "HOME": "/home/me",
    "HF_TOKEN": "hf_abcdef",
    "signing_key": "first line\nsecond line",
    "UNSUSPECTED": "0123456789abcdefgh",
    "MAX_TOKENS": "100000",
    "GIT_AUTHOR_NAME": "Somebody",
}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/home/me/port/src/a.c:3 in /home/me/port.", "./src/a.c:3 in .."),
        ("/home/me/portal /home/men /srv/home/me", "~/portal /home/men /srv/home/me"),
        ("Bearer hf_abcdef", "Bearer [HF_TOKEN]"),
        ("> second line", "> [signing_key]"),
        ("id=0123456789abcdefgh", "id=[UNSUSPECTED]"),
        ("ssh://me:word@host/x", "ssh://[redacted]@host/x"),
        ("Somebody counted 100000", "Somebody counted 100000"),
    ],
)
def test_logs_lose_paths_and_secrets_and_nothing_else(text, expected):
    assert Redactor(Path("/home/me/port"), ENVIRONMENT).log(text) == expected


def test_documents_are_redacted_at_any_depth():
    redactor = Redactor(Path("/srv/port"), ENVIRONMENT)
    redactor.shorten(Path("/srv/models/tiny"))
    found = redactor.document({"a": [{"model": "/srv/models/tiny"}, 3], "b": ("hf_abcdef", None)})
    assert found == {"a": [{"model": "../models/tiny"}, 3], "b": ["[HF_TOKEN]", None]}
