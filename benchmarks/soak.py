"""Run many turns with random stops, switches of model, adapter and device, and killed workers, to find leaks.

    python -m benchmarks.soak [TURNS] [SEED]

It makes its own tiny models and uses every device. It fails on a hang, a stray process, or memory that grew by a tenth.
"""

import asyncio
import contextlib
import gc
import os
import random
import sys
import tempfile
import threading
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
from msgspec.structs import replace

from benchmarks import case
from engine.case import Message, Outcome
from engine.models.lora.matrices import Pair, Place
from engine.models.lora.store import AdapterEntry, LoraAdapter
from engine.models.tiny import write_tiny_checkpoint
from engine.service import Service

BASELINE_TURN, PATIENCE_S, GROWTH = 100, 90, 1.1
CHANCES = {"plain": 62, "stop": 15, "adapter": 10, "new chat": 4, "model": 3, "device": 3, "kill": 3}
MODELS, ADAPTERS = ("first", "second"), (None, "one", "two")


async def stock(service: Service, folder: Path) -> None:
    """Add the tiny models and the random LoRA adapters that the turns choose from."""
    for seed, name in enumerate(MODELS):
        write_tiny_checkpoint(folder / name, seed=seed)
        await service.add(folder / name, "cpu", lambda _: None)
    numbers = np.random.default_rng(0)
    for name in filter(None, ADAPTERS):
        pair = Pair(*(numbers.normal(0, 0.2, shape).astype(np.float32) for shape in ((128, 4), (4, 128))))
        entry = AdapterEntry(source=name, rank=4, modules=["q_proj"])
        service.adapters.save(LoraAdapter(name, entry, {Place(0, "q_proj"): pair}), name)


async def disturb(service: Service, turn: "asyncio.Task[Outcome]", how: str, after_s: float) -> None:
    """After `after_s` seconds, or when the turn ends, stop the reply if `how` is "stop", or else kill the worker."""
    await asyncio.wait([turn], timeout=after_s)
    if how == "stop":
        for reply in service.host.replies:
            reply.cancel()
    elif pid := service.host.worker_pid:
        with contextlib.suppress(psutil.NoSuchProcess):
            psutil.Process(pid).kill()
        await asyncio.sleep(0.1)  # let the host notice an idle worker's death, or the next turn would fail


async def levels(service: Service) -> dict[str, int]:
    """Return the memory use and the number of child processes, after a fixed turn that loads the same model."""
    assert (await service.ask(case(MODELS[0], max_tokens=8))).status == "ok"
    gc.collect()
    app, worker = psutil.Process(), psutil.Process(service.host.worker_pid)
    return {
        "app KB": app.memory_info().rss >> 10,
        "worker KB": worker.memory_info().rss >> 10,
        "processes": len(app.children(recursive=True)),
    }


async def soak(service: Service, turns: int, chance: random.Random) -> None:
    devices = [device.id for device in service.devices.usable()]
    model, device, adapter, endings = MODELS[0], "cpu", None, Counter[str]()
    messages: list[Message] = []
    for number in range(1, turns + 1):
        event = chance.choices(list(CHANCES), list(CHANCES.values()))[0]
        model = chance.choice(MODELS) if event == "model" else model
        device = chance.choice(devices) if event == "device" else device
        adapter = chance.choice(ADAPTERS) if event == "adapter" else adapter
        messages = [*([] if event == "new chat" else messages[-12:]), Message("user", f"Turn {number}")]
        disturbed = event in ("stop", "kill")
        question = case(
            model, "", adapter, device, max_tokens=120 if disturbed else 12, temperature=number % 2, seed=number
        )
        async with asyncio.timeout(PATIENCE_S):
            turn = asyncio.create_task(service.ask(replace(question, messages=messages)))
            if disturbed:
                await disturb(service, turn, event, chance.expovariate(50))
            outcome = await turn
        assert outcome.status == "ok" or (event, outcome.status) == ("kill", "crash"), (number, event, outcome.error)
        messages.append(Message("assistant", outcome.text[:12]))
        endings[f"{device} {outcome.finish_reason or outcome.status}"] += 1
        if number == min(BASELINE_TURN, turns):
            before = await levels(service)
    after = await levels(service)
    print(f"{turns} turns: {dict(sorted(endings.items()))}")
    print(", ".join(f"{name} {before[name]} -> {after[name]}" for name in after))
    assert all(after[name] <= before[name] * GROWTH for name in after)


async def main(turns: str = "1000", seed: str = "0") -> None:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        os.environ["DMLCHAT_HOME"] = scratch
        async with Service() as service:
            await stock(service, Path(scratch))
            await soak(service, int(turns), random.Random(int(seed)))
        await asyncio.sleep(0.5)
        stray = psutil.Process().children(recursive=True)
        print(f"left over: {len(stray)} processes, {threading.active_count() - 1} threads")
        assert not stray


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
