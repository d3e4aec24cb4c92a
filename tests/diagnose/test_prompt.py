"""`check` says when the engine ran other tokens than the user meant."""

import json

import pytest
from port.engine import Engine, Style
from port.model import Model
from port_dumps import NOISE, TOKENS, VOCABULARY, check, dumped, ids, proven_ids, report, small_model

slow = pytest.mark.slow
SPECIAL = ["<pad>", "<s>", "<|im_start|>", "<|im_end|>"]
BOS, START, END, NEWLINE = 1, 2, 3, 10
TEMPLATE = (
    "<s>{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>{{ '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)
PROMPT = "Count from one to ten."
PLAIN = list(PROMPT.encode())
CHAT = [BOS, START, *b"user\n", *PLAIN, END, NEWLINE, START, *b"assistant\n"]
CHAT_WITHOUT_NEWLINE = [BOS, START, *b"user\n", *PLAIN, END, START, *b"assistant\n"]


@pytest.fixture
def model(cli):
    """Return a model whose tokenizer gives each character's code, and adds a BOS."""
    folder = small_model(bos_token_id=BOS)
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    single = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    adds_bos = {"type": "TemplateProcessing", "single": single, "pair": single}
    adds_bos["special_tokens"] = {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}}
    vocabulary = {text: code for code, text in enumerate([*SPECIAL, *map(chr, range(len(SPECIAL), VOCABULARY))])}
    document = {"version": "1.0", "post_processor": adds_bos, "decoder": {"type": "Fuse"}}
    document["added_tokens"] = [{"id": code, "content": text} | flags for code, text in enumerate(SPECIAL)]
    document["model"] = {"type": "BPE", "vocab": vocabulary, "merges": []}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "<|im_end|>"}
    (folder / "tokenizer.json").write_text(json.dumps(document))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": TEMPLATE}))
    return folder


def test_tokens_that_contradict_the_dump_are_a_mismatch(cli):
    model = small_model()
    other = [*TOKENS[:9], TOKENS[9] ^ 1, *TOKENS[10:]]
    ran = check(cli, dumped(model), model, "--tokens", ",".join(map(str, other)))
    assert ran.status == 1
    assert ids(ran)[0] == "token-mismatch"


@slow
def test_a_prompt_that_contradicts_the_dump_is_shown_as_text(cli, model):
    ran = check(cli, dumped(model, tokens=CHAT_WITHOUT_NEWLINE), model, "--prompt", PROMPT)
    assert ran.status == 1
    cause = ran.json["causes"][0]
    assert (cause["id"], "\\n" in cause["summary"], "<|im_end|>" in cause["summary"]) == ("token-mismatch", True, True)


@slow
def test_a_prompt_that_agrees_with_the_dump_passes_without_a_warning(cli, model):
    status, text = report(cli, dumped(model, tokens=CHAT), model, "--prompt", PROMPT)
    assert (status, "Warning:" in text) == (0, False), text


@slow
@pytest.mark.parametrize("count", [0, 1, 2])
def test_a_missing_or_doubled_bos_is_a_warning_on_the_first_screen(cli, model, count):
    ran = cli("check", dumped(model, tokens=[BOS] * count + PLAIN), "--model", model, *NOISE)
    screen = " ".join(ran.out.splitlines()[:24])
    assert (ran.status, "BOS" in screen.partition("Warning:")[2]) == (0, count != 1), ran.out


@slow
@pytest.mark.parametrize(("tokens", "warned"), [(CHAT, False), (CHAT_WITHOUT_NEWLINE, True)], ids=["right", "near"])
def test_ids_that_only_look_like_the_chat_template_are_remarked_on(cli, model, tokens, warned):
    status, text = report(cli, dumped(model, tokens=tokens), model)
    assert (status, "template" in text) == (0, warned)


@slow
def test_from_text_alone_a_missing_bos_is_a_token_mismatch(cli, model):
    prompt = "Count:"
    generated = Engine(Model(model), Style()).generate(list(prompt.encode()), 40)
    text = "".join(SPECIAL[code] if code < len(SPECIAL) else chr(code) for code in generated)
    ran = cli("check", "--model", model, "--prompt", prompt, "--no-chat-template", f"--generated={text}", "--json")
    assert ran.status == 1
    assert proven_ids(ran) == ["token-mismatch"]
    assert "BOS" in str(ran.json["causes"][0])
