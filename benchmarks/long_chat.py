"""Measure how much time the KV cache saves on the next turn of a 2,000-token chat.

    python -m benchmarks.long_chat MODEL [DEVICE] [ROUNDS]

The time to that turn's first token is compared with a full prefill of the same prompt, both when the turn comes after a
pause and when it comes at once. On the CPU, the worker's peak memory is also compared with a bare loop's.
"""

import asyncio
import dataclasses
import statistics
import sys

from msgspec.structs import replace

from benchmarks import STORY, case
from benchmarks.apart import Apart
from benchmarks.bare import Bare
from engine.case import Message
from engine.models.names import DEFAULT_CONTEXT
from engine.prompt.prompter import Prompter
from engine.providers import usage
from engine.service import Service

PROMPT_TOKENS, REPLY_TOKENS, NEXT_TOKENS = 1850, 128, 24


def opening(prompter: Prompter) -> list[Message]:
    """Return a first message that is long enough to make a prompt of PROMPT_TOKENS tokens."""
    notes: list[str] = []
    while len(prompter.encode(messages := [Message("user", " ".join([*notes, STORY]))])) < PROMPT_TOKENS:
        notes.append(f"On day {len(notes) + 1} the keeper counted {len(notes) * 7 % 23} ships.")
    return messages


async def next_turn(service: Service, model: str, device: str, messages: list[Message], pauses: bool) -> float:
    """Run two turns, and return the second one's time to first token with the cache divided by that without it."""
    service.host.options.adjust = lambda request: request
    question = case(model, device=device, max_tokens=REPLY_TOKENS, temperature=0.8)
    first = await service.ask(replace(question, messages=messages))
    assert first.first_token_seconds, first.error
    await asyncio.sleep((1 + first.first_token_seconds / 4) * pauses)  # reading the reply takes a person longer
    messages = [*messages, Message("assistant", first.text), Message("user", "What happened next?")]
    question = replace(question, messages=messages, options=replace(question.options, max_tokens=NEXT_TOKENS))
    reused = await service.ask(question)
    service.host.options.adjust = lambda request: dataclasses.replace(request, reuse=False)
    full = await service.ask(question)
    assert reused.first_token_seconds and full.first_token_seconds
    print(
        f"{full.prompt_tokens} tokens, {first.output_tokens} of them the last reply's: "
        f"{reused.first_token_seconds:.3f} s against {full.first_token_seconds:.3f} s, "
        f"with {'the same' if reused.text == full.text else 'ANOTHER'} text",
        flush=True,
    )
    return reused.first_token_seconds / full.first_token_seconds


async def main(model: str, device: str = "cpu", rounds: str = "2") -> None:
    async with Service() as service:
        folder = service.library.find(model).path
        messages = opening(prompter := Prompter(folder))
        for label, pauses in ("after a pause", True), ("at once", False):
            ratios = [await next_turn(service, model, device, messages, pauses) for _ in range(int(rounds))]
            print(f"next turn {label}, against a full prefill: {statistics.median(ratios):.3f}")
        if device == "cpu":
            assert service.host.worker_pid
            with Apart(Bare, folder, usage.inference_threads(), DEFAULT_CONTEXT) as bare:
                bare.call("speeds", (prompter.encode(messages) * 2)[:2000], NEXT_TOKENS)
                ours, theirs = (usage.peak_memory_bytes(pid) or 0 for pid in (service.host.worker_pid, bare.pid))
            print(f"peak memory: worker {ours >> 20} MB, bare loop {theirs >> 20} MB, ratio {ours / theirs:.2f}")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
