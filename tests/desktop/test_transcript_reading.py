"""What a screen reader finds in the transcript."""

from PySide6.QtGui import QAccessible

from tests.support.chats import REQUEST, answer, talk
from tests.support.replies import drawn
from tests.support.window import turns


def read(widget):
    """Return the name and the text of each visible control, in the order of the accessibility tree."""

    def walk(node):
        if not node.state().invisible:
            yield (
                node.text(QAccessible.Text.Name),
                node.text(QAccessible.Text.Description) or node.text(QAccessible.Text.Value),
            )
            for index in range(node.childCount()):
                yield from walk(node.child(index))

    return list(walk(QAccessible.queryAccessibleInterface(widget)))


def messages(window):
    return [(who, text) for who, text in read(window.chat.transcript) if who in ("Your message", "Reply")]


async def test_messages_are_in_reading_order_also_after_older_turns_load(open_window, history):
    chat = talk(history, *(text for n in range(30) for text in (f"q{n}", f"**a{n}**"))).chat
    window = await open_window()
    await window.chat.state.open(chat.id)
    transcript = window.chat.transcript

    for direction in -1, -1, -1, -1, 1, 1:
        transcript.turn_page(direction)

        assert messages(window) == [
            said for n in transcript.views for said in (("Your message", f"q{n}"), ("Reply", f"a{n}"))
        ]


async def test_a_turn_reads_from_top_to_bottom_with_formulas_as_their_source(open_window, history):
    chat = talk(history, "Why?", "Before")
    answer(chat, chat.regenerate(chat.turns[0], REQUEST), r"<think>Hm</think>As \(x^2\) is **so**.")
    window = await open_window()
    await window.chat.state.open(chat.chat.id)
    (view,) = turns(window)
    view.reply.thinking.toggle.click()

    await drawn(view)

    order = ["Your message", "Thinking", "Reply", "Previous version", "Copy reply"]
    assert [name for name, _ in read(view) if name in order] == order
    assert messages(window) == [("Your message", "Why?"), ("Reply", r"As \(x^2\) is so.")]
