"""Markdown may style a reply, and must never drop or change its characters."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PySide6.QtCore import QUrl
from PySide6.QtGui import QDesktopServices, QGuiApplication, QTextTable

from engine.prompt.thinking import split_thinking
from tests.support.replies import blocks_of, drawn, in_pieces, on_screen, showing, styled
from ui.desktop.chat import markdown
from ui.desktop.chat.markdown_page import MarkdownPage
from ui.desktop.theme import theme

WORDS_IN_ROWS = r"""
    2*3*4 a**b**c x**2 (a+b)*(c+d) a*(b+c)*d 5*-3 长*宽*高 f***ing ****1234 *.py *.txt *.* *.c,*.h **/*.js
    src/**/test/**
    **/node_modules/** /*note*/ f(*args, **kwargs) COUNT(*) "*" .* ^a.*b*$ \d+\.\d* \*x\* \\d \[1\] \[a-z\] s/\(a\)/\1/
    \([0-9]+\) \(.*\) \$5 \# \_ C:\Users\user\.cache\_tmp \\files\share C:\dir\ C:\*.* \\?\C:\(x86) __init__.py __name__
    snake_case_name _private a_1 ___ ~ ~/.bashrc ~5 a~~b~~c &amp; &copy; &#42; AT&T <b>x</b> <br> <!--x--> <a@b.org>
    <https://example.com> https://example.com/a_b_c?x=%20&y=*1* www.example.com a[0](1) [x](file:///a) [x]() [1] [^1]
    [](https://example.com) ![a](https://example.com/a.png) $5 $6.50 $5-$10 5$ US$3 $HOME $PATH $HOME/$USER ${A}${B}
    $(a)$(b) $HOME:$(pwd) $$ $$$ C# #1 #tag a|b || -5 +1 >= -> --flag ... (c) 1/2 word 灯台 שלום 🎉
"""
WORDS = WORDS_IN_ROWS.split()
LINES = [
    *["42.", "1)", "007.", "-", "+", "*", "#", "##", ">", "=", "+ 456", "> 5", ">= 5", ">>> 1 + 1", "# of items"],
    *["1984. A good year", "[1]: https://example.com", '[a]: b "c"', "[^1]: A note", "* * * * * job", "~~~ hi ~~~"],
]
TEXTS = [
    *["The box holds 2*3*4 = 24 litres.", r"The cache is in C:\Users\user\.cache\_tmp on \\files\share."],
    *["*.py and *.txt", "*args and **kwargs", "2 * 3 * 4", "$5 and $6", "5 $ or 6 $", "$5 or 6$", "$HOME and $PATH"],
    *["1. a\n1. b\n1. c", "3. a\n7. b\n2. c", "1) a\n2) b", "1999. a\n2004. b", "1. a\n2.\n3. c", "1. 2. 3. Go"],
    *["- old\n+ new", "12\n+ 34", "x\n=\n5", "x\n-\ny", "a \\\nb\\", "if x:\n    y\n\tz", "a    b", "one\ntwo"],
    *["*\n**\n***\n****", ">>> a\n... b\n1", "# install it\nmake", "a | b\nc | d", "\\[ not closed\nx"],
]
PIECES = [
    "\n",
    "\n\n",
    "```\n",
    "- a",
    "1. b",
    "> q",
    "# H",
    "text ",
    "**",
    "    c",
    "|a|b|\n|-|-|\n",
    "---",
    "\r\n",
    "2",
]
INLINE = ["word", " word", " ", ".", "1", "*", "_", "`", "[a]", "(", "http://b", "www", ")", "$", "\\", "-", "+", "灯"]


def is_bold(look):
    return look.fontWeight() > 400


def cells_of(view):
    (table,) = (frame for frame in view.pages[0].document().rootFrame().childFrames() if isinstance(frame, QTextTable))
    cells = [table.cellAt(row, column) for row in range(table.rows()) for column in range(table.columns())]
    return [view.pages[0].plain_text(cell.firstPosition(), cell.lastPosition()) for cell in cells]


async def test_ordinary_text_is_shown_exactly_as_written():
    for text in *WORDS, *LINES, *TEXTS:
        with showing(text) as view:
            await drawn(view)
            assert on_screen(view) == text


async def test_no_character_of_ordinary_text_is_lost_however_it_is_combined_and_streamed():
    words = st.lists(st.sampled_from(WORDS), min_size=1, max_size=6).map(" ".join)
    lines = st.lists(words | st.sampled_from(LINES) | st.just(""), min_size=1, max_size=6)

    @given(lines=lines, length=st.integers(7, 60))
    def check(lines, length):
        with showing(*in_pieces(text := "\n".join(lines), length)) as view:
            assert on_screen(view).split() == text.split()

    check()


async def test_whatever_the_markup_no_letter_or_digit_is_lost_or_moved():
    markup = [*"*_~`$\\|#>-+=[]()!<&;:. \t\n", "**", "\n\n", "\n- ", "\n> ", "\n7. ", "\n  ", "\n|-|-|\n", "- " * 9]

    @given(pieces=st.lists(st.sampled_from([*markup, "a", "B", "3", "灯"]), min_size=10, max_size=50))
    def check(pieces):
        with showing(text := "".join(pieces)) as view:
            shown = "".join(page.plain_text() for page in view.pages)
            assert [*filter(str.isalnum, shown)] == [*filter(str.isalnum, text)]

    check()


async def test_a_page_shows_at_every_token_what_rendering_it_whole_would():
    theme().choose("light")
    growing, whole = MarkdownPage("", markdown.Joint()), MarkdownPage("", markdown.Joint())

    @given(pieces=st.lists(st.sampled_from(PIECES + INLINE * 2 + INLINE[:2] * 9), min_size=5, max_size=20))
    def check(pieces):
        for count in range(len(pieces) + 1):
            for page in growing, whole:
                page.set_source("".join(pieces[:count]), growing=page is growing)
                page._update()
            assert growing.toHtml() == whole.toHtml()

    check()


@pytest.mark.parametrize(
    ("text", "shown", "bold", "italic"),
    [
        ("**bold**, *italic* and _so_.", "bold, italic and so.", ["bold"], ["italic", "so"]),
        ("***both*** (*a*) __two words__", "both (a) two words", ["both", "two words"], ["both", "a"]),
        ("**提示：**请先保存文件。", "提示：请先保存文件。", ["提示："], []),  # noqa: RUF001
        ("これは**「重要」**です", "これは「重要」です", ["「重要」"], []),
        ("**(주의)**를 **API**를", "(주의)를 API를", ["(주의)", "API"], []),
        ("**A**pple **Note:**it **a**/**b**", "Apple Note:it a/b", ["A", "Note:", "a", "b"], []),
        (r"**2*3*4** **C:\dir\** **.env**", r"2*3*4 C:\dir\ .env", ["2*3*4", "C:\\dir\\", ".env"], []),
        ("**__init__** with **kwargs and **it**", "__init__ with **kwargs and it", ["__init__", "it"], []),
        ("# C #\n## Two ##", "C #\nTwo", ["C #", "Two"], []),
    ],
)
async def test_emphasis_is_styled(text, shown, bold, italic):
    with showing(text) as view:
        assert on_screen(view) == shown
        assert (styled(view, is_bold), styled(view, lambda look: look.fontItalic())) == (bold, italic)


async def test_lists_are_lists_and_their_items_keep_a_leading_sign():
    with showing("1. a\n2. b\n\t+ c\n\n- > 5\n- # of x\n* - 3\n\nThen\n\n42. Alone") as view:
        items = [block.text() for block in blocks_of(view.pages[0]) if block.textList()]

        assert items == ["1. a", "2. b", "c", "> 5", "# of x", "- 3"] and on_screen(view).endswith("42. Alone")


async def test_a_quote_ends_before_a_prompt_and_deep_nesting_loses_nothing():
    nested = "".join(f"{'  ' * depth}- i{depth}\n" for depth in range(30))

    with showing(f"> a\n>>> b\n\n{nested}") as view:
        assert on_screen(view).replace("- ", "").split() == ["a", ">>>", "b", *(f"i{depth}" for depth in range(30))]


@pytest.mark.parametrize(
    ("row", "cells"),
    [
        ("| `a | b` | bitwise or |", ["a | b", "bitwise or"]),
        (r"| `a \| b` | c \| d |", ["a | b", "c | d"]),
        (r"| $|x|$ | \(\|y\|\) |", ["$|x|$", r"\(\|y\|\)"]),
        ("| P(A|B) | given |", ["P(A|B)", "given"]),
        ("| a | b | surplus |", ["a", "b | surplus"]),
        ("|$5|$6|", ["$5", "$6"]),
        ("| ` | a ` |", ["`", "a `"]),
        ("| Mon | shop<br>cook<BR />`<br>` <i>x</i> |", ["Mon", "shop\ncook\n<br> <i>x</i>"]),
        ("| - | |", ["-", ""]),
        ("| short |", ["short", ""]),
    ],
)
async def test_a_table_keeps_every_cell(row, cells):
    with showing(f"| # | B |\n|---|--:|\n{row}\nAfter") as view:
        assert cells_of(view) == ["#", "B", *cells] and on_screen(view).endswith("After")


async def test_a_table_has_borders():
    with showing("| a | b |\n|---|---|\n| c | d |") as view:
        image = view.pages[0].grab().toImage()

    column = [image.pixelColor(round(6 * image.devicePixelRatio()), y).name() for y in range(image.height())]
    assert column.count(theme().colours.border_strong) >= 3


async def test_addresses_are_links_without_the_punctuation_around_them():
    text = '(https://a.org/x_(y)). **www.b.org**, 见https://c.org/d。[e](https://e.org "Title") `https://f.org` main.py'

    with showing(text) as view:
        assert styled(view, lambda look: look.isAnchor()) == [
            "https://a.org/x_(y)",
            "www.b.org",
            "https://c.org/d",
            "e",
        ]
        assert 'e "Title"' in on_screen(view)


@pytest.mark.parametrize(
    "source",
    [
        '<img src="http://example.com/x.png">',
        "![x](http://example.com/x.png)",
        "[x](file:///etc/passwd) [y](javascript:alert(1)) <mailto:a@example.com>",
        '```"><img src=x>\n<img src=x>\n```',
        "$<img src=x>$",
    ],
)
def test_nothing_in_a_reply_can_load_or_open_anything_but_a_web_link(source):
    html = markdown.render(source, "default").html

    assert "<img" not in html
    assert html.count("href=") == html.count('href="http://')


async def test_code_is_highlighted_and_copied_inside_lists_and_keeps_the_rest_of_its_first_line():
    with showing('1. Run:\n   ```python title="a.py"\n\n   import os\n   ```') as view:
        await drawn(view)

        view.pages[0].headers[0].copy.click()
        assert QGuiApplication.clipboard().text() == "\nimport os" and 'title="a.py"' in on_screen(view)
        assert "import" in "".join(styled(view, is_bold))


@pytest.mark.parametrize("opening", ["<think>\n", ""])
async def test_thinking_is_folded_until_it_is_asked_for(opening):
    with showing(*in_pieces(f"{opening}Let me see\n</think>\n\nFour", 3)) as view:
        assert on_screen(view) == "Four" and not view.thinking.body.pages
        view.thinking.toggle.click()
        assert on_screen(view.thinking.body) == "Let me see"


def test_a_tag_that_is_only_quoted_is_not_thinking():
    reply = "Like so:\n```\n<think>\nx\n</think>\n```"

    assert split_thinking(reply) == ("", reply, False)


async def test_right_to_left_text_starts_at_the_right():
    with showing("שלום עולם\n\nHello") as view:
        first = view.pages[0].textCursor()
        first.setPosition(0)
        assert view.pages[0].cursorRect(first).left() > view.width() * 0.9


async def test_only_a_click_on_a_web_link_opens_anything(monkeypatch):
    opened = []
    monkeypatch.setattr(QDesktopServices, "openUrl", opened.append)
    with showing("[a](https://example.com/) ![b](https://example.com/b.png)") as view:
        assert not opened

        for url in "file:///tmp", "https://example.com/":
            view.pages[0].anchorClicked.emit(QUrl(url))

    assert opened == [QUrl("https://example.com/")]
