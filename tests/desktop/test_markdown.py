import pytest
from hypothesis import given
from hypothesis import strategies as st
from PySide6.QtCore import QUrl
from PySide6.QtGui import QDesktopServices, QGuiApplication

from engine.prompt.thinking import split_thinking
from ui.desktop.chat import markdown, paging
from ui.desktop.chat.markdown_page import MarkdownPage
from ui.desktop.chat.reply_view import ReplyView
from ui.desktop.theme import theme

PIECES = [
    "\n",
    "\n\n",
    "```\n",
    "- a",
    "1. b",
    "> q",
    "# h",
    "text ",
    "**",
    "    c",
    "|a|b|\n|-|-|\n",
    "---",
    "\r\n",
    "2",
]
INLINE = [
    "word",
    " word",
    " ",
    ".",
    "1",
    "*",
    "_",
    "`",
    "[a]",
    "(",
    "http://b",
    ")",
    "&",
    "amp",
    ";",
    "\\",
    "-",
    "!",
    "灯",
]


def pages_of(pieces):
    pages, tail = [], ""
    for piece in pieces:
        tail += piece
        while cut := paging.next_cut(tail):
            pages.append(tail[: cut.at])
            tail = cut.lead + tail[cut.at :]
    return [*pages, tail]


def streamed(text, step):
    theme().choose("light")
    view = ReplyView()
    view.resize(600, 400)
    view.show()
    for at in range(0, len(text), step):
        view.append(text[at : at + step])
        view._draw()
    view.flush()
    view.hide()
    return view


def html_of(source):
    return markdown.render(source, "default").html


@pytest.mark.parametrize(
    "source",
    [
        '<img src="http://example.com/x.png">',
        "![x](http://example.com/x.png)",
        "[x](file:///etc/passwd) [y](javascript:alert(1)) <mailto:a@example.com>",
        '```"><img src=x>\n<img src=x>\n```',
    ],
)
def test_nothing_in_a_reply_can_load_or_open_anything_but_a_web_link(source):
    html = html_of(source)

    assert "<img" not in html
    assert html.count("href=") == html.count('href="http://')


def test_code_is_highlighted_and_found_inside_lists():
    markdown.lexer_for("python").result()
    rendered = markdown.render("1. Run:\n   ```python\n   import os\n   ```", "default")

    assert rendered.code == [markdown.CodeBlock("python", "import os")]
    assert "color:" in rendered.html


@given(pieces=st.lists(st.sampled_from(PIECES), min_size=20, max_size=80))
def test_pages_cut_while_streaming_render_like_the_whole(monkeypatch, pieces):
    monkeypatch.setattr(paging, "PAGE_WEIGHT", 10)
    monkeypatch.setattr(paging, "LONGEST_WEIGHT", 10**6)

    assert "".join(map(html_of, pages_of(pieces))) == html_of("".join(pieces))


@given(pieces=st.lists(st.sampled_from([*PIECES, "|1|2|\n", "line\n" * 4]), min_size=20, max_size=80))
def test_even_cuts_inside_a_block_do_not_depend_on_how_the_text_arrived(monkeypatch, pieces):
    monkeypatch.setattr(paging, "PAGE_WEIGHT", 300)
    monkeypatch.setattr(paging, "LONGEST_WEIGHT", 500)

    assert pages_of(pieces) == pages_of(["".join(pieces)])


async def test_a_page_shows_at_every_token_what_rendering_it_whole_would():
    theme().choose("light")
    growing, whole = MarkdownPage(""), MarkdownPage("")

    @given(pieces=st.lists(st.sampled_from(PIECES + INLINE * 2 + INLINE[:2] * 9), min_size=5, max_size=20))
    def check(pieces):
        growing.show_markdown("")
        for count in range(1, len(pieces) + 1):
            growing.show_markdown("".join(pieces[:count]), growing=True)
            whole.show_markdown("".join(pieces[:count]))
            assert growing.toHtml() == whole.toHtml()

    check()


async def test_a_long_block_is_paged_without_losing_a_line_and_copies_as_one():
    code, rows = "\n".join(f"x = {n}\n" for n in range(300)), "".join(f"|r{n}|c|\n" for n in range(150))
    items = "".join(f"{n}. i{n}\n" for n in range(1, 200))

    view = streamed(f"```\n{code}\n```\n\n|h|h|\n|-|-|\n{rows}\n{items}\n{'w ' * 6000}", 700)

    shown = " ".join(page.toPlainText() for page in view.pages).split()
    assert [word for word in shown if word[0] in "ri"] == [f"r{n}" for n in range(150)] + [
        f"i{n}" for n in range(1, 200)
    ]
    assert shown.count("w") == 6000 and max(len(page.toPlainText()) for page in view.pages) <= paging.LONGEST_WEIGHT
    (header,) = [header for page in view.pages for header in page.headers if not header.isHidden()]
    header.copy.click()
    assert QGuiApplication.clipboard().text() == code


@pytest.mark.parametrize("opening", ["<think>\n", ""])
async def test_thinking_is_folded_until_it_is_asked_for(opening):
    view = streamed(f"{opening}Let me see\n</think>\n\nFour", 3)

    assert [page.toPlainText() for page in view.pages] == ["Four"] and not view.thinking.body.pages
    view.thinking.toggle.click()
    assert view.thinking.body.pages[0].toPlainText() == "Let me see"


def test_a_tag_that_is_only_quoted_is_not_thinking():
    reply = "Like so:\n```\n<think>\nx\n</think>\n```"

    assert split_thinking(reply) == ("", reply, False)


async def test_right_to_left_text_starts_at_the_right():
    (page,) = (view := streamed("שלום עולם\n\nHello", 99)).pages

    first = page.textCursor()
    first.setPosition(0)
    assert page.cursorRect(first).left() > view.width() * 0.9


async def test_only_a_click_on_a_web_link_opens_anything(monkeypatch):
    opened = []
    monkeypatch.setattr(QDesktopServices, "openUrl", opened.append)
    view = streamed("[a](https://example.com/) ![b](https://example.com/b.png)", 99)
    assert not opened

    for url in "file:///tmp", "https://example.com/":
        view.pages[0].anchorClicked.emit(QUrl(url))

    assert opened == [QUrl("https://example.com/")]
