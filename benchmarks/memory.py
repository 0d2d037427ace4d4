"""Compare the app's estimate of a model's memory with the worker's real peak, on the CPU.

python -m benchmarks.memory MODEL...
"""

import asyncio
import sys

from benchmarks import STORY, case
from engine.providers.usage import peak_memory_bytes
from engine.service import Service


async def main(*models: str) -> None:
    async with Service() as service:
        for model in models:
            for context, repeats in (1024, 1), (1024, 70), (4096, 1), (4096, 150):
                await service.host.unload()
                estimate = (await service.check(model, "cpu", context, lambda _: None)).estimate
                outcome = await service.ask(case(model, STORY * repeats, context=context, max_tokens=8))
                peak = (pid := service.host.worker_pid) and peak_memory_bytes(pid)
                assert estimate and peak
                print(
                    f"{model}, context {context}, prompt {outcome.prompt_tokens}: peak {peak >> 20} MB, "
                    f"estimate {estimate}, ratio {estimate.total_bytes / peak:.2f}",
                    flush=True,
                )


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
