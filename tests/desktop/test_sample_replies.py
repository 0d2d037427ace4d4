"""Replies of the kinds that models really write, from a real model through the window and back from the history."""

import pytest
from PySide6.QtGui import QGuiApplication

from engine.models.tiny import CHAT_TEMPLATE
from tests.support import ROOT
from tests.support.replies import FORMULA, drawn, on_screen, showing
from tests.support.window import reply_to, turns


def sample(name):
    return (ROOT / "tests/samples/replies" / name).read_text("utf-8").strip()


@pytest.mark.parametrize("name", ["bare-number.md", "backslash-underscore.md"])
async def test_a_reply_without_markup_is_shown_as_it_is(name):
    with showing(sample(name)) as view:
        assert on_screen(view).split() == sample(name).split()


@pytest.mark.parametrize(
    ("name", "shown", "hidden"),
    [
        ("asterisks.md", "2*3*4", "**"),
        ("cjk-bold.md", "", "*"),
        ("table-pipe.md", "a | b\nbitwise or", "`"),
        ("table-br.md", "", "<br>"),
        ("latex.md", FORMULA, "\\frac"),
    ],
)
async def test_markup_styles_a_reply_and_takes_nothing_from_it(name, shown, hidden):
    with showing(sample(name)) as view:
        await drawn(view)

        assert shown in on_screen(view) and hidden not in on_screen(view)


@pytest.mark.parametrize(("name", "opening"), [("thinking-opened-by-template.md", "<think>"), ("channels.txt", "")])
async def test_thinking_is_kept_from_the_answer_also_after_a_restart(open_scripted, open_window, name, opening):
    window = await open_scripted(sample(name))
    folder = window.controller.service.library.find("scripted").path
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE.replace("assistant\n", f"assistant{opening}\n"))

    view = await reply_to(window, "The capital of Norway?")
    view.copy.click()
    restarted = await open_window()
    await restarted.chat.state.open(window.chat.conversation.chat.id)

    assert QGuiApplication.clipboard().text() == "Oslo."
    for each in view, turns(restarted)[0]:
        assert on_screen(each.reply) == "Oslo." and each.reply.thinking.text
