import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PySide6.QtCore import QPoint
from PySide6.QtGui import QGuiApplication

from tests.support import until
from tests.support.chats import talk
from tests.support.replies import blocks_of, drawn, finish_drawing, in_pieces, on_screen, showing
from tests.support.window import turns
from ui.desktop.chat.markdown import paging
from ui.desktop.chat.markdown_page import MarkdownPage


def repeated(pattern, count=300):
    return "".join(pattern.format(f"w{n}") for n in range(count))


SHAPES = {
    "table": "|h|h|\n|-|-|\n" + repeated("|{}|c|\n"),
    "list": repeated("7. {}\n"),
    "nested lists": "1. Top\n   - Next\n" + repeated("     - {}\n"),
    "paragraph": repeated("{}\n"),
    "line": repeated("**{} b** ", 1500),
    "word": repeated("{}.", 2000),
    "line in an item": "- " + repeated("{} ", 2000),
    "quote": repeated("> {}\n"),
    "list in a quote": "> - Top\n" + repeated(">   - {}\n"),
    "code in a list": "1. Top\n2. ```\n" + repeated("   {}\n") + "   ```",
    "line of code": "```\n" + repeated("{} ", 2000) + "\n```",
    "cell": "|h|\n|-|\n|" + repeated("{} ", 2000),
}


@pytest.mark.parametrize("shape", SHAPES)
async def test_any_long_block_is_split_into_small_pages_that_keep_its_words_and_its_style(shape):
    with showing(text := SHAPES[shape]) as view:
        finish_drawing()

        shown = "".join(page.toPlainText() + ("" if shape == "word" else " ") for page in view.pages)
        assert re.findall(r"w\d+", shown) == re.findall(r"w\d+", text) and not set(shown) & set("*>`#-")
        assert len(view.pages) > 2 and max(len(page.toPlainText()) for page in view.pages) <= paging.PAGE_WEIGHT
        blocks = [block for page in view.pages for block in blocks_of(page) if "w" in block.text()]
        if "list" in shape:
            assert len({block.textList().format().indent() if block.textList() else 0 for block in blocks}) == 1


async def test_streaming_in_any_pieces_ends_in_the_same_display(monkeypatch):
    monkeypatch.setattr(paging, "PAGE_WEIGHT", 500)
    pieces = ["\n", "\n\n", "```\n", "- a", "  - b\n", "1. c", "> q", "# H", "text " * 30, "**", "|a|b|\n|-|-|\n"]

    @settings(max_examples=40)
    @given(
        text=st.lists(st.sampled_from([*pieces, "|1|2|\n", "\r\n"]), min_size=20, max_size=50),
        length=st.integers(9, 99),
    )
    def check(text, length):
        with showing(*in_pieces("".join(text), length)) as streamed, showing("".join(text)) as whole:
            finish_drawing()
            assert [page.toHtml() for page in streamed.pages] == [page.toHtml() for page in whole.pages]

    check()


@pytest.mark.parametrize("code", [repeated("x = {}\n\n") + "end", repeated("{} ", 2500) + "end"], ids=["lines", "line"])
async def test_code_that_spans_pages_copies_as_one(code):
    with showing(*in_pieces(f"```\n{code}\n```\n\n```\nother\n```", 700)) as view:
        header, _ = [header for page in view.pages for header in page.headers if not header.isHidden()]
        header.copy.click()

        assert QGuiApplication.clipboard().text() == code


async def test_a_long_reply_is_drawn_a_page_at_a_time_and_the_text_being_read_stays_still(open_window, history):
    chat = talk(history, "Go", repeated("- {}\n\n", 1200)).chat
    window = await open_window()
    await window.chat.state.open(chat.id)
    (view,), transcript = turns(window), window.chat.transcript
    assert not on_screen(view.reply)
    await until(lambda: "w1199" in on_screen(view.reply) and view.height() == view.heightForWidth(view.width()))
    bar = transcript.verticalScrollBar()

    bar.setValue(bar.value() - 100)

    last = view.reply.pages[-1]
    before = last.mapTo(transcript, QPoint())
    await drawn(view)
    await until(lambda: view.height() == view.heightForWidth(view.width()))
    assert last.mapTo(transcript, QPoint()) == before and on_screen(view.reply).split() == repeated("{} ", 1200).split()


async def test_a_search_hit_in_a_long_message_is_revealed_once_it_is_drawn(open_window, history):
    chat = talk(history, repeated("{}\n", 900), "Done").chat
    window = await open_window()
    await window.chat.state.open(chat.id)
    (view,), transcript = turns(window), window.chat.transcript

    transcript.reveal(view.turn, lambda view: view.highlight("w444"))

    await drawn(view)
    ((page, hit),) = [(page, hit) for page in view.findChildren(MarkdownPage) for hit in page.extraSelections()]
    await until(lambda: transcript.rect().contains(page.mapTo(transcript, page.cursorRect(hit.cursor).center())))


async def test_the_users_message_is_shown_as_typed_with_its_fenced_block_as_code(open_window, history):
    typed = "  # **Why** $x$ <b>\n\n\n- 1. a\\*"
    chat = talk(history, f"{typed}\n```python\nprint(1)\n```\nThanks", "So").chat
    window = await open_window()

    await window.chat.state.open(chat.id)

    (page,) = (page for page in turns(window)[0].findChildren(MarkdownPage) if page.accessibleName() == "Your message")
    assert page.toPlainText().startswith(f"{typed}\nprint(1)\n") and page.toPlainText().endswith("\nThanks")
    page.headers[0].copy.click()
    assert QGuiApplication.clipboard().text() == "print(1)"
