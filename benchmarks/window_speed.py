"""Compare the decode speed in the window with a bare loop's, running the two alternately.

python -m benchmarks.window_speed MODEL [PAIRS]
"""

import asyncio
import statistics
import sys
from typing import TYPE_CHECKING

from benchmarks import STORY
from benchmarks.apart import Apart
from benchmarks.bare import Bare
from benchmarks.desktop import in_window, reply_to, scratch_home
from engine.base.background import in_thread
from engine.chats.records import ChatSettings
from engine.models.names import DEFAULT_CONTEXT
from engine.providers.usage import inference_threads

if TYPE_CHECKING:
    from ui.desktop.window import Window

PROMPTS = STORY, "Write a Python class for a linked list, with insert, delete and search."
TOKENS = 100
_QUIET_S = 1.5  # long enough for the worker to finish rereading its reply into the KV cache, which it does when idle


async def ratio(window: "Window", bare: Apart, prompt: str) -> float:
    """Return the window's decode speed divided by the bare loop's, for a prompt and a reply of the same lengths."""
    window.chat.new_chat()
    window.chat.state.configure(ChatSettings(max_tokens=TOKENS))
    await asyncio.sleep(0.5)
    await reply_to(window, prompt)
    outcome = window.chat.conversation.turns[0].outcome
    assert outcome and outcome.tokens_per_second
    await asyncio.sleep(_QUIET_S)
    _, loop = await in_thread(lambda _: bare.call("speeds", list(range(outcome.prompt_tokens)), outcome.output_tokens))
    return outcome.tokens_per_second / float(loop)


async def main(window: "Window", model: str, pairs: str = "20") -> None:
    window.controller.remember(model_writes_titles=False)  # a title would be written during the bare loop's turn
    folder = window.controller.service.library.find(model).path_for("cpu")
    with Apart(Bare, folder, inference_threads(), DEFAULT_CONTEXT) as bare:
        ratios = [await ratio(window, bare, PROMPTS[pair % len(PROMPTS)]) for pair in range(int(pairs))]
    low, middle, high = statistics.quantiles(ratios)
    print(f"window / bare loop: {middle:.2f} (quartiles {low:.2f} to {high:.2f}), of {len(ratios)} pairs")


if __name__ == "__main__":
    with scratch_home(sys.argv[1]):
        in_window(lambda window: main(window, *sys.argv[1:]))
