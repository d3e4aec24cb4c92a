import numpy as np
from markdown_it import MarkdownIt
from report_cases import judged, wrong_rope_base

from cacheoracle.report.markdown import render_markdown

PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def test_the_block_holds_the_verdict_the_place_the_map_the_cause_and_the_provenance():
    native, oracle, config = wrong_rope_base()
    result = judged(native, oracle, explain=True, config=config, provenance={"model": "tiny_llama"})
    tokens = PARSER.parse(text := render_markdown(result))
    (fence,) = (token.content for token in tokens if token.type == "fence")
    assert text.startswith("**DIFFERENT**")
    assert "layers.0.keys  float32 [1, 2, 40, 32]" in fence
    assert "█" in fence
    assert "**Cause:** rope-frequency (base 10000" in text
    assert "<td>tiny_llama</td>" in PARSER.render(text)


def test_names_stay_text():
    name = "``` <img src=x> [a](b) *c* _d_ ~~e~~ | &amp; \\\n# f"
    ones = np.ones(9, np.float32)
    result = judged({name: -ones, "z": ones}, {name: ones, "z": ones}, explain=True, provenance={name: name})
    tokens = PARSER.parse(render_markdown(result))
    inline = [child for token in tokens for child in token.children or []]
    assert {child.type for child in inline} <= {"text", "strong_open", "strong_close"}
    assert [child.content for child in inline].count(name.replace("\n", "\\n")) == 3  # the table's three cells
    assert sum(token.type == "fence" for token in tokens) == 1
