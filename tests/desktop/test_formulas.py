import pytest
from PySide6.QtCore import QPoint
from PySide6.QtGui import QColor, QGuiApplication, QImage

from tests.support.replies import FORMULA, drawn, on_screen, showing
from ui.desktop.chat.markdown.typesetting import typeset
from ui.desktop.theme import theme

SAMPLE = "The set is \\(\\{1, 2\\}\\), and\n\\[\nx + y\n=\n5\n\\]"


def ink_of(view, colour, scale=1):
    """Return the pixels of the first page that have exactly this colour, on a screen with this pixel ratio."""
    image = QImage(view.pages[0].size() * scale, QImage.Format.Format_RGB32)
    image.setDevicePixelRatio(scale)
    image.fill(QColor(theme().colours.surface))
    view.pages[0].render(image, QPoint())
    wanted, width = QColor(colour).rgb(), image.width()
    return [(at % width, at // width) for at, pixel in enumerate(image.bits().cast("I")) if pixel == wanted]


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        (SAMPLE, "The set is @, and\n@"),
        ("$x$, $ y^2 $, $$z_1$$ and the $n$th cost $5 and $6", "@, @, @ and the @th cost $5 and $6"),
        ("So $$\na\n- b\n$$", "So @"),
        ("1. **$a*b*c$**\n   $$\n   x\n   + 1\n   $$\n2. 即$y$是", "1. @\n@\n2. 即@是"),
        ("| $|x|$ |\n|---|\n| \\(a_1\\) |", "@\n@"),
        ("`$x$` and\n```\n\\[x\\]\n```", "$x$ and\n\\[x\\]"),
        (r"$\unknown{a*b*}_c_$ and \(\frac{1}{\)", r"$\unknown{a*b*}_c_$ and \(\frac{1}{\)"),
    ],
)
async def test_formulas_are_typeset_wherever_they_stand(text, shown):
    with showing(text) as view:
        await drawn(view)

        assert on_screen(view).replace(FORMULA, "@") == shown


@pytest.mark.parametrize(
    "latex",
    [
        r"x = \frac{-b \pm \sqrt{b^2 - 4ac}}{2a}",
        r"\begin{aligned} f(x) &= (x+1)^2 \\[4pt] &= x^2 + 2x + 1 \end{aligned}",
        r"|x| = \begin{cases} x & \text{if } x \geq 0 \\ -x & \text{if x < 0} \end{cases}",
        r"\begin{pmatrix} 1 & -2 \\ 3 & 4 \end{pmatrix} \binom{n_{1}}{k}",
        r"\boxed{\sum_{k=0}^{\infty} \frac{x^k}{k!}} \tag{1}",
        r"\hat{y} \in \mathbb{R}^n, \overline{AB} \implies 50% \text{ of R\&D, \$5}",
        r"\text{softmax}\left(\frac{QK^T}{\sqrt{d_k}}\right) \leftarrow \lim_{x \to 0} \int_0^1 2ex\,dx",
    ],
)
def test_the_formulas_that_models_write_are_typeset_in_the_colour_of_the_text(latex):
    parts = typeset(latex, True)

    assert parts and not any("black" in part.svg for part in parts)


@pytest.mark.parametrize(
    "latex",
    [
        *[r"\frac{1}", "x^", "{x", "x}", r"\left( x", "a & b", r"\ce{H2O}", r"\text{面积}", r"\text{a \alpha}"],
        *[
            r"\begin{tikzcd} a \end{tikzcd}",
            r"\begin{array}{c|c} 1 & 2 \end{array}",
            r"\begin{cases} a",
            r"\phantom{1}2",
        ],
        *[r"\def\a{\a\a}\a", "{" * 40 + "x" + "}" * 40, r"\frac{1}{" * 30 + "2" + "}" * 30, "x+" * 5000 + "1"],
        *[
            r"a\hspace{99999em}b",
            r"\rule{9em}{9e9em}",
            r"\href{file:///a}{x}",
            r"\includegraphics{a.png}",
            r"\input{a}",
        ],
        r'\text{</mtext><image href="a.png"/><mtext>} \unicode{x41}',
    ],
    ids=lambda latex: latex[:24],
)
def test_what_would_be_wrong_or_costly_is_not_typeset(latex):
    assert typeset(latex, True) == []


def test_a_formula_cannot_put_an_address_or_a_tag_in_its_picture():
    (part,) = typeset(r'\color{url(a.svg)} x \text{</mtext><image href="a.png"/>}', False)

    assert "url(" not in part.svg and "href" not in part.svg and "<image" not in part.svg


async def test_while_streaming_a_formula_shows_as_its_source_and_once_typeset_stays_so():
    with showing() as view:
        for count, character in enumerate(SAMPLE + "\nDone", 1):
            view.append(character)
            view._draw()
            if count in (SAMPLE.index(", and"), len(SAMPLE)):
                await drawn(view)

            expected = (SAMPLE + "\nDone")[:count].replace(r"\(\{1, 2\}\)", FORMULA)
            assert on_screen(view) == expected.replace(SAMPLE[SAMPLE.index("\\[") :], FORMULA).strip()


async def test_a_formula_follows_the_theme_and_the_text_size_and_is_sharp_on_the_baseline():
    with showing(r"**L** $\color{red} \mathbf{L}$", width=90) as view:
        await drawn(view)
        heights = []
        try:
            for choice, percent in ("dark", 200), ("light", 100):
                theme().choose(choice, percent)
                await drawn(view)
                letter, formula = (
                    {y for _, y in ink_of(view, colour, 4)} for colour in (theme().colours.text, theme().colours.danger)
                )
                assert abs(max(letter) - max(formula)) <= 4 and len(formula) == pytest.approx(len(letter), rel=0.2)
                heights.append(len(formula))
        finally:
            theme().choose("light", 100)

        assert heights[0] / heights[1] == pytest.approx(2, rel=0.15)


async def test_a_wide_formula_wraps_and_one_that_cannot_is_reached_by_scrolling():
    terms = " + ".join(f"a_{{{n}}}" for n in range(40))
    with showing(f"$${terms}$$", width=400) as wrapped, showing(f"$$\\sqrt{{{terms}}}$$", width=400) as whole:
        await drawn(wrapped)
        await drawn(whole)

        assert on_screen(wrapped).count(FORMULA) > 3 and not wrapped.pages[0].horizontalScrollBar().maximum()
        assert on_screen(whole) == FORMULA and whole.pages[0].horizontalScrollBar().isVisible()


async def test_a_copied_selection_holds_the_source_of_its_formulas():
    text = f"🎉 {SAMPLE}\n$x$ $x$ and ${' + '.join('abcdefghijklmnop')}$"
    with showing(text) as view:
        await drawn(view)
        (page,) = view.pages

        page.selectAll()
        page.copy()

        assert "$" not in on_screen(view) and QGuiApplication.clipboard().text() == text
