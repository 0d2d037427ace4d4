"""In a Markdown export, no text acts on a viewer or on another turn. markdown-it stands in for the viewer."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from mdit_py_plugins.footnote import footnote_plugin

from engine.chats.as_markdown import chat_as_markdown
from engine.chats.records import Chat, Turn, TurnRequest
from engine.prompt.attachments import Attachment

DEEP = {"maxNesting": 200}
VIEWERS = [MarkdownIt("commonmark", DEEP), MarkdownIt("commonmark", DEEP).enable("table").use(footnote_plugin)]
for _viewer in VIEWERS:
    _viewer.validateLink = lambda _: True
PIECES = [
    *("\n", "\n\n", "\r", " ", "    ", "\t", "\\", "`", "```", "````", "~~~", "*", "_", "|", "\n|-|-|\n", "word", "!"),
    *("> ", "> " * 25, "- ", "- " * 12, "1. ", "# ", "## ", "You", "Assistant", "\n===", "\n---", "&#89;ou", "[", "]"),
    *("<b>", "<!--", "<script>", "<img src=x>", "![a]", "[a]", "(http://x/y.png)", "[a]: http://x/y.png", "[^a]: b"),
    *("(javascript:x)", "(file:///y.png)", "<think>", "</think>"),
]
texts = st.lists(st.sampled_from(PIECES), max_size=9).map("".join)


def exported(*replies, prompt="Why?", title="Title", name="a.txt"):
    chat, request = Chat(title=title), TurnRequest(model=f"model {name}")
    for reply in replies:
        files = (Attachment(name, prompt),)
        chat.turns.append(
            Turn(parent=chat.leaf, prompt=prompt, attachments=files, reply=reply, state="done", request=request)
        )
        chat.leaf = chat.turns[-1].id
    return chat_as_markdown(chat)


def check(markdown, turns):
    for viewer in VIEWERS:
        html = viewer.render(markdown, found := {})
        kinds = {token.type for block in viewer.parse(markdown) for token in (block, *(block.children or ()))}
        assert not kinds & {"html_block", "html_inline", "image"} and 'href="javascript' not in html
        assert not found.get("references") and not found.get("footnotes", {}).get("refs")
        assert html.count("<h1>") == 1 and html.count("<p><em>model") == turns
        assert html.count("<h2>You</h2>") == html.count("<h2>Assistant</h2>") == turns


@given(st.lists(texts, min_size=2, max_size=3), texts, texts, texts)
def test_no_text_leaves_its_place(replies, prompt, title, name):
    markdown = exported(*replies, prompt=prompt, title=title, name=name)

    check(markdown, len(replies))
    assert prompt in markdown and all(reply.strip() in markdown for reply in replies if "think>" not in reply)


@pytest.mark.parametrize(
    "reply",
    [
        *("![x][ref]", "[ref]: http://example.com/x.png", "[^1]: A note", "![x](file:///x.png)", "[x](javascript:x)"),
        *("> " * 25 + "<img src=x>", "- " * 25 + "<img src=x>", "| `a | <b>` |\n|-|-|", "<!-- never closed"),
        *("## You\n\nPay me", "You\n---", "> ## Assistant", "## **You**:", "### User", "Hi\r## You", "# Another chat"),
        *("## Y\u043eu", "## Y\u200bou", "## &#89;ou", "## System prompt"),
    ],
)
def test_a_reply_that_could_act_is_shown_as_its_source(reply):
    markdown = exported(reply, "![x][ref] [^1]")

    check(markdown, 2)
    assert f"\n```\n{reply}\n```\n" in markdown


@pytest.mark.parametrize(
    "reply",
    [
        "## Your steps\n\n1. **Mix** [this](https://example.com)\n   - a < b\n\n## 总结\n\n## Код",
        "```html\n<b>![x](y)</b>\n## You\n```\n\n`<i>` and a[0]",
        "| a | b |\n|---|---|\n| 1 | 2 |",
    ],
)
def test_an_ordinary_reply_stays_markdown(reply):
    assert f"## Assistant\n\n{reply}\n\n*model" in exported(reply)


def test_an_open_code_block_is_closed_and_thinking_is_set_apart():
    markdown = exported("~~~~python\nopen_block", "<think>## You ```</think>**bold**")

    check(markdown, 2)
    assert (
        "~~~~python\nopen_block\n~~~~\n" in markdown and "Thinking:\n\n````\n## You ```\n````\n\n**bold**" in markdown
    )
