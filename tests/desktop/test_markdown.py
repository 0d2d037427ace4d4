import pytest
from hypothesis import given
from hypothesis import strategies as st

from ui.desktop.chat import markdown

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
    rendered = markdown.render("1. Run:\n   ```python\n   import os\n   ```", "default")

    assert rendered.code == [markdown.CodeBlock("python", "import os")]
    assert "color:" in rendered.html


@given(pieces=st.lists(st.sampled_from(PIECES), min_size=20, max_size=80))
def test_pages_cut_while_streaming_render_like_the_whole(monkeypatch, pieces):
    monkeypatch.setattr(markdown, "PAGE_CHARACTERS", 10)
    pages, tail = [], ""
    for piece in pieces:
        tail += piece
        while end := markdown.page_end(tail):
            pages.append(tail[:end])
            tail = tail[end:]

    assert "".join(map(html_of, [*pages, tail])) == html_of("".join(pieces))
