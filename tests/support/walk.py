"""A seeded walk of appends, rewinds, stops and adapter switches on the backend `direct`, held to GenAI on the CPU.

    python -m tests.support.walk CHECKPOINT DEVICE STEPS

It prints what it saw as JSON. It has a process of its own, because a GPU's provider cannot be unloaded again.
"""

import asyncio
import itertools
import json
import operator
import random
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import psutil

from engine.inference.plan import Choice
from engine.inference.planner import Planner
from engine.service import Service
from engine.worker import protocol
from tests.reference import cases
from tests.support import ROOT
from tests.support.models import cpu_generator
from tests.support.worker import Worker

CONTEXT, LONGEST_CHAT = 640, 120
ADAPTERS = (None, "q-and-v", "everything")
MOVES = ("append", "append", "append", "edit", "regenerate", "stop reading", "stop writing", "switch")


def walk(checkpoint, device, steps):
    command = [sys.executable, "-m", "tests.support.walk", str(checkpoint), device, str(steps)]
    done = subprocess.run(command, cwd=ROOT, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


async def plans_for(checkpoint, device):
    """For each adapter: the plan that is tested, and the CPU's plan on GenAI."""
    async with Service() as service:
        name = (await service.add(checkpoint, "cpu", lambda _: None, precision="fp32")).name
        for kind in filter(None, ADAPTERS):
            await service.add_adapter(str(cases.write_adapter(service.home / kind, kind)), name, lambda _: None)
        planner = Planner(service.library, service.devices)
        return {
            adapter: (
                await planner.plan_for(Choice(name, device, adapter, CONTEXT, backend="direct")),
                await planner.plan_for(Choice(name, "cpu", adapter)),
            )
            for adapter in ADAPTERS
        }


class Walk:
    def __init__(self, plans):
        assert len({json.dumps(plan.load, default=vars) for plan, _ in plans.values()}) == 1  # no switch reloads
        self.plans, self.adapter, self.chance = plans, None, random.Random(0)
        self.worker, self.cached = Worker(plans[None][0].load), []
        self.seen = {"logit_error": 0.0, "token_error": 0.0, "tokens": 0, "most_read_again": 0, "reused": 0}

    def some(self, count):
        return [self.chance.randrange(3, 97) for _ in range(count)]

    def turn(self, chat, most, stop_after=None):
        """Get a reply, and hold the prompt's logits and each written token to a fresh run on the CPU."""
        worker, seen = self.worker, self.seen
        worker.cancel_after = lambda response: stop_after is not None and isinstance(response, stop_after)
        reason = worker.generate(chat, max_tokens=most, keep=True).reason
        assert reason == ("stopped" if stop_after else "context" if most is None else "max_tokens")
        shared = len(list(itertools.takewhile(bool, map(operator.eq, self.cached, chat[:-1]))))
        assert worker.reused <= shared
        seen["most_read_again"] = max(seen["most_read_again"], shared - worker.reused)
        seen["reused"] += worker.reused
        self.cached = chat[: worker.sent(protocol.Prefilled)[-1].tokens]
        if reply := worker.reply:
            plan = self.plans[self.adapter][1]
            rows = cpu_generator(plan.folder.path, chat + reply, plan.mount).get_output("logits")[0, len(chat) - 1 : -1]
            seen["logit_error"] = max(seen["logit_error"], float(abs(worker.prompt_logits - rows[0]).max()))
            seen["token_error"] = max(seen["token_error"], float((rows.max(-1) - rows[range(len(reply)), reply]).max()))
            seen["tokens"] += len(reply)
            if self.chance.random() < 0.5:  # the user takes a while to type
                worker.model.read_last_reply()
                self.cached = chat + reply
        return chat + reply

    def switch(self, adapter):
        self.adapter, self.cached = adapter, []
        self.worker.model.activate(self.plans[adapter][0].activation)

    def move(self, move, chat, answered):
        """Return the next prompt, and that with its reply."""
        if move == "switch":
            self.switch(self.chance.choice([each for each in ADAPTERS if each != self.adapter]))
        elif move == "edit" or len(answered) > LONGEST_CHAT:
            chat = chat[: self.chance.randint(0, min(len(chat), LONGEST_CHAT // 2))] + self.some(5)
        elif move != "regenerate":
            chat = answered + self.some(self.chance.randint(1, 40))
        stop_after = {"stop reading": protocol.Prefilled, "stop writing": protocol.Token}.get(move)
        return chat, self.turn(chat, self.chance.randint(2, 6), stop_after)


def main(checkpoint, device, steps):
    plans, counts = asyncio.run(plans_for(Path(checkpoint), device)), Counter()
    if plans[None][0].load.binding.uses_direct3d:
        from tests.wine.gpu_counts import count_gpu_work  # only on Windows

        counts = count_gpu_work(plans[None][0].load.binding.luid)
    walker = Walk(plans)
    # The whole context comes first. That also meets every shape, after which nothing more may be allocated.
    assert len(walker.turn(walker.some(CONTEXT - 3), None)) == CONTEXT
    for adapter in (*ADAPTERS, None):
        walker.switch(adapter)
    chat, answered = walker.some(30), []
    walker.turn(chat, 3)
    at_first, moves, memory = dict(counts), Counter(), []
    counts.clear()
    for _ in range(int(steps)):
        moves[move := walker.chance.choice(MOVES)] += 1
        chat, answered = walker.move(move, chat, answered)
        memory.append(psutil.Process().memory_info().rss)
    half = len(memory) // 2
    growth = float(np.median(memory[-10:]) - np.median(memory[half : half + 10]))
    facts = {"moves": moves, "at_first": at_first, "later": counts, "late_growth_bytes": growth}
    print(json.dumps(walker.seen | facts | {"alignment": walker.worker.backend.alignment_tokens}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
