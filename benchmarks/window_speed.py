"""Decoding in the window against `ask`, in interleaved pairs:  python -m benchmarks.window_speed MODEL [PAIRS]"""

import asyncio
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from benchmarks import STORY
from benchmarks.desktop import in_window, reply_to, scratch_home
from engine.background import in_thread
from engine.history.records import ChatSettings

if TYPE_CHECKING:
    from ui.desktop.window import Window

PROMPTS = STORY, "Write a Python class for a linked list, with insert, delete and search."
TOKENS = 100


def speed_of_ask(model: str, prompt: str) -> float:
    arguments = ["ask", prompt, "--model", model, "--device", "cpu", "--max-tokens", str(TOKENS), "--json"]
    done = subprocess.run(
        [sys.executable, Path(__file__).parents[1] / "main.py", *arguments], capture_output=True, check=True
    )
    return float(json.loads(done.stdout)["tokens_per_second"])


async def main(window: "Window", model: str, pairs: str = "6") -> None:
    async def measure(prompt: str) -> float:
        window.chat.new_chat()
        window.chat.session.configure(ChatSettings(max_tokens=TOKENS))
        await asyncio.sleep(0.5)
        started_s, used_s = time.perf_counter(), time.process_time()
        await reply_to(window, prompt)
        share = (time.process_time() - used_s) / (time.perf_counter() - started_s)
        outcome = window.chat.conversation.turns[0].outcome
        assert outcome and outcome.tokens_per_second and outcome.model == model
        asked = await in_thread(lambda _: speed_of_ask(model, prompt))
        print(
            f"window {outcome.tokens_per_second:.1f} tok/s, using {share:.0%} of a core itself; ask {asked:.1f} tok/s"
        )
        return outcome.tokens_per_second / asked

    ratios = [await measure(PROMPTS[pair % len(PROMPTS)]) for pair in range(int(pairs))]
    print(f"window / ask: {statistics.median(ratios):.2f}, the median of {len(ratios)} pairs")


if __name__ == "__main__":
    with scratch_home(sys.argv[1]):
        in_window(lambda window: main(window, *sys.argv[1:]))
