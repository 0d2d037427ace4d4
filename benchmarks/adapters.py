"""Measure how long it takes to switch LoRA adapters on the CPU, and what being ready for one costs in decode speed.

    python -m benchmarks.adapters MODEL ADAPTER_PATH

The plain model and the one that is ready for the adapter each have a worker, and take turns.
"""

import asyncio
import os
import statistics
import sys
import tempfile
import time

from benchmarks import case
from engine.events import AdapterInUse, Event
from engine.inference.plan import Choice
from engine.service import Service

ROUNDS, TOKENS = 25, 64


async def main(model: str, adapter_path: str) -> None:
    folder, switched = str(Service().library.find(model).path), asyncio.Event()

    def on_event(event: Event) -> None:
        if isinstance(event, AdapterInUse):
            switched.set()

    async def speed(service: Service, adapter: str | None) -> float:
        return (await service.ask(case(folder, adapter=adapter, max_tokens=TOKENS))).tokens_per_second or 0

    with tempfile.TemporaryDirectory() as empty, tempfile.TemporaryDirectory() as stocked:
        os.environ["DMLCHAT_HOME"] = empty
        async with Service() as plain:
            await speed(plain, None)
            os.environ["DMLCHAT_HOME"] = stocked
            async with Service(on_event) as ready:
                name = await ready.add_adapter(adapter_path, folder, lambda _: None)
                await speed(ready, None)
                switches_s, ratios = [], []
                for adapter in [name, None] * 5:
                    switched.clear()
                    started_s = time.perf_counter()
                    ready.host.preload(Choice(folder, "cpu", adapter, backend="direct"))
                    await switched.wait()
                    switches_s.append(time.perf_counter() - started_s)
                for _ in range(ROUNDS):
                    ratios.append(await speed(ready, None) / await speed(plain, None))
    print(f"first switch {switches_s[0]:.3f} s, later ones at most {max(switches_s[1:]):.3f} s")
    print(f"decoding with None selected, against the plain model: median {statistics.median(ratios):.3f}")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
