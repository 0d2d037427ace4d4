"""Open a chat whose one message is a giant block of 16 KB, and time the longest stall until all of it is drawn.

A stall is given in the processor time of the window's thread, which other programs on the computer do not inflate.
"""

import asyncio
import itertools
import os
import time
from typing import TYPE_CHECKING

from benchmarks.desktop import in_window, stalls
from benchmarks.growth import Figures
from engine.base import off_loop
from engine.chats.records import Chat, Turn, TurnRequest
from ui.desktop.chat.backlog import backlog
from ui.desktop.chat.markdown_page import MarkdownPage

if TYPE_CHECKING:
    from ui.desktop.window import Window

CHARACTERS = 16_000
SHAPES = {  # the start of each message, and the part that is repeated with a rising number
    "table": ("| Step | Name | Note |\n|---|---|---|\n", "| # | `step_#` | scales by # |\n"),
    "list": ("", "- item # of the **list**\n"),
    "nested lists": ("1. Top\n", "   - item #\n     - below it\n"),
    "paragraph": ("", "Line # of the paragraph.\n"),
    "line": ("", "word # and *more* "),
    "word": ("", "x#"),
    "quote": ("", "> Line # of the quote.\n"),
    "code": ("```json\n", '{"key": [#, true]}, '),
    "code blocks": ("", "```python\nx = #\n```\n"),
    "formulas": ("", "So $\\frac{x^{#}}{2}$ holds.\n\n"),
    "user's message": ("", "Line # of a pasted log.\n"),
}


def message(shape: str, length: int) -> str:
    start, part = SHAPES[shape]
    parts = (part.replace("#", str(number)) for number in itertools.count(1000))
    return start + "".join(itertools.islice(parts, length // len(part.replace("#", "1000"))))


def measure(scale: int) -> Figures:
    os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")
    figures: Figures = {}

    async def open_each(window: "Window") -> None:
        await asyncio.sleep(2)  # until the window has done its own work after the start
        for shape in SHAPES:
            text = message(shape, CHARACTERS * scale)
            prompt, reply = (text, "Yes") if shape == "user's message" else ("Go on", text)
            turn = Turn(parent=None, prompt=prompt, reply=reply, state="done", request=TurnRequest(model="model"))
            await off_loop(window.chat.state.history.merge, [chat := Chat(title=shape, turns=[turn], leaf=turn.id)])
            with stalls() as passes:  # this includes closing the chat before it
                started_s = time.thread_time()
                await window.chat.state.open(chat.id)
                await asyncio.sleep(0.2)
                while backlog().jobs or not all(page.is_settled for page in window.findChildren(MarkdownPage)):
                    await asyncio.sleep(0.2)
            figures[f"{shape}: longest stall, s"] = max(own_s for _, own_s in passes)
            figures[f"{shape}: all drawn, s"] = time.thread_time() - started_s

    in_window(open_each)
    return figures
