"""Measure how the window copes with a reply of 20,000 tokens that arrives at 1,000 tokens a second.

    python -m benchmarks.long_reply

A script stands in for the worker, since no real model is fast enough. The host, window and history are the real ones.
"""

import asyncio
import itertools
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from benchmarks.desktop import describe_stalls, in_window, reply_to, scratch_home, stalls
from engine.events import ReplyGrew
from engine.inference.execution import Execution

if TYPE_CHECKING:
    from ui.desktop.window import Window

TOKENS, TOKENS_PER_SECOND, TOKEN_CHARACTERS, PARTS = 20_000, 1000, 4, 5


def _function(n: int) -> str:
    return f'def step_{n}(values):\n    """Scale them."""\n    return [v * {n} for v in values if v > 0]  # {n}\n\n'


def _rows(numbers: range) -> str:
    return "| Step | Name | Note |\n|---|---|---|\n" + "".join(
        f"| {n} | `step_{n}` | scales by {n} |\n" for n in numbers
    )


def _mixed() -> Iterator[str]:
    for n in itertools.count():
        yield f"## Part {n}\n\n" + "The **keeper** climbs the stairs, and lights the `lamp` at dusk. " * 6 + "\n\n"
        yield f"- one\n- two\n\n```python\n{_function(n) * 4}```\n\n{_rows(range(n, n + 8))}\n"


SHAPES = {
    "prose, code and tables": "".join(itertools.islice(_mixed(), 400)),
    "one code block": f"```python\n{''.join(map(_function, range(1000, 2000)))}",
    "one table": _rows(range(1000, 4000)),
}


async def main(window: "Window") -> None:
    controller, text = window.controller, ""
    marks_s: list[float] = []

    async def feed(self: Execution) -> None:
        started_s = time.perf_counter()
        for token in range(TOKENS):
            if (early_s := started_s + token / TOKENS_PER_SECOND - time.perf_counter()) > 0:
                await asyncio.sleep(early_s + 0.004)
            if token % (TOKENS // PARTS) == 0:
                marks_s.append(time.process_time())
            self.builder.count_token(time.perf_counter() - started_s)
            self.builder.text += (part := text[token * TOKEN_CHARACTERS :][:TOKEN_CHARACTERS])
            self._tell(ReplyGrew(part, self.builder.build()))
        marks_s.append(time.process_time())

    controller.model, Execution.run = "script", feed  # type: ignore[method-assign]
    for shape, text in SHAPES.items():
        window.chat.new_chat()
        marks_s.clear()
        await asyncio.sleep(1.5)
        with stalls() as passes:
            await reply_to(window, "Go on")
            await asyncio.sleep(0.3)
        assert window.chat.conversation.turns[0].reply == text[: TOKENS * TOKEN_CHARACTERS]
        costs_s = [after - before for before, after in itertools.pairwise(marks_s)]
        print(f"{shape}: {describe_stalls(passes)}")
        print(f"  processor seconds for each fifth: {' '.join(f'{cost:.2f}' for cost in costs_s)}")
        print(f"  last / first: {costs_s[-1] / costs_s[0]:.2f}")


if __name__ == "__main__":
    with scratch_home():
        in_window(main)
