"""Cards as the Hub's library and a CommonMark parser read them."""

from huggingface_hub import DatasetCard
from hypothesis import example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import rlrec
from rlrec.commands.inspect import markdown

PARSER = MarkdownIt().enable(["table", "strikethrough"])
HOSTILE = (
    "---\nlicense: x\n---\n# <script>*a*</script> | [b](c) ![d](e) ```\n1. $(touch x)\n    &amp;"
)


def texts_of(page):
    """Yields the text of each heading, paragraph and cell, and asserts that it has no markup."""
    for token in PARSER.parse(page):
        assert token.type != "html_block"
        if token.type == "inline":
            assert {child.type for child in token.children} <= {"text", "softbreak"}, token.content
            yield "".join(child.content or " " for child in token.children)


@settings(max_examples=1000)
@given(st.text("a1 \n\t\\`*_[]()<>|~$&#!+-=.:;é", max_size=12))
@example(HOSTILE)
def test_text_stays_text(text):
    assert " ".join(texts_of(markdown.paragraphs(text))).split() == text.split()
    cells = list(texts_of(markdown.table(("a", "b"), [(text, "c")])))
    assert cells == ["a", "b", " ".join(text.split()), "c"]
    (block,) = PARSER.parse(markdown.code("sh", text))
    assert block.content.rstrip() == text.rstrip()


def test_a_card_keeps_the_users_text(tmp_path):
    meta = dict.fromkeys(("title", "description", "author", "license", HOSTILE), HOSTILE)
    dataset = rlrec.collect("CartPole-v1", tmp_path / "in.h5", episodes=2, meta=meta, task=HOSTILE)
    rlrec.inspect(dataset, card=tmp_path / "README.md")
    card = DatasetCard.load(tmp_path / "README.md")
    assert (card.data.license, card.data.pretty_name.split()) == ("other", HOSTILE.split())
    page = card.text.replace("`recipe.toml`", "recipe.toml")
    assert list(texts_of(page)).count(" ".join(HOSTILE.split())) == 7
