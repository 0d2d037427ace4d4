"""Measure how long Stop takes to end a reply during loading, prefill and decoding.

python -m benchmarks.stop MODEL [DEVICE]
"""

import asyncio
import random
import sys
import time

from benchmarks import STORY, case
from engine.events import Event, Progress, ReplyGrew
from engine.service import Service

ROUNDS = 8


async def main(model: str, device: str = "cpu") -> None:
    reached = {stage: asyncio.Event() for stage in ("load", "prefill", "decode")}

    def on_event(event: Event) -> None:
        if isinstance(event, ReplyGrew):
            reached["decode"].set()
        elif isinstance(event, Progress):
            reached["prefill" if event.task == "prefill" else "load"].set()

    async with Service(on_event) as service:
        for stage, prompt in ("load", STORY), ("prefill", STORY * 200), ("decode", STORY):
            waits_s = []
            for _ in range(ROUNDS):
                await service.host.unload()
                reached[stage].clear()
                reply = service.host.submit(case(model, prompt, device=device))
                await reached[stage].wait()
                await asyncio.sleep(random.uniform(0.1, 0.5))
                started_s = time.perf_counter()
                reply.cancel()
                assert (await reply.outcome).finish_reason == "stopped"
                waits_s.append(time.perf_counter() - started_s)
            print(f"{stage}: at most {max(waits_s):.3f} s in {ROUNDS} rounds")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
