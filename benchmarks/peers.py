"""Compare the app's speed and accuracy on the CPU with those of a bare runtime loop and of llama.cpp.

    python -m benchmarks.peers MODEL [speed|profile|agreement]

MODEL is a Llama in the library, with its checkpoint. This needs the `peers` extra. The three take turns on the same
prompt with the same number of threads, and each ratio that is printed is the median of the rounds' ratios.
"""

import asyncio
import statistics
import sys
from pathlib import Path

import numpy as np

from benchmarks import QUESTIONS, converted, files, filler
from benchmarks.apart import Apart
from benchmarks.bare import Bare, Profiled
from benchmarks.direct import Loop
from benchmarks.llama import KINDS, Llama, write_gguf
from engine.base.units import format_bytes
from engine.case import Case, Message
from engine.inference.host import ModelHost
from engine.inference.plan import Choice
from engine.inference.planner import Planner
from engine.lab.bench import without_shortcuts
from engine.models.entries import Model
from engine.models.names import DEFAULT_CONTEXT
from engine.prompt.budget import prompt_for
from engine.prompt.prompter import Prompter
from engine.providers.usage import inference_threads, peak_memory_bytes
from engine.service import Service

ROUNDS, PROMPT_TOKENS, OUTPUT_TOKENS, REPLY_TOKENS = 11, 256, 64, 100
_SETTLE_S = 0.1  # the runtime's threads go on spinning for a moment after a run


def gguf_of(model: Model, precision: str) -> Path:
    """Return the model's GGUF file at this precision, writing it on first use."""
    assert model.entry.checkpoint
    if not (file := files() / f"{model.name}-{precision}.gguf").exists():
        write_gguf(model.home / model.entry.checkpoint, file, precision)
    return file


async def speed(service: Service, model: Model) -> None:
    """Print the prefill and decode speeds of the app, the bare loop and llama.cpp, at each precision."""
    quick_host, settings = ModelHost(service.library, service.devices), (inference_threads(), DEFAULT_CONTEXT)

    async def speeds(host: ModelHost, question: Case) -> tuple[float, float | None]:
        host.options.adjust = without_shortcuts
        outcome = await host.run(question)
        assert outcome.first_token_seconds and outcome.output_tokens == question.options.max_tokens, outcome.error
        await asyncio.sleep(_SETTLE_S)
        return PROMPT_TOKENS / outcome.first_token_seconds, outcome.tokens_per_second

    for precision in KINDS:
        folder, rounds = converted(model, "cpu", precision), []
        question = filler(str(folder), PROMPT_TOKENS, max_tokens=OUTPUT_TOKENS)
        quick_question = filler(str(folder), PROMPT_TOKENS, max_tokens=2, quick_prefill=True)
        prompt, _ = prompt_for(question, Prompter(folder), None)
        with Apart(Bare, folder, *settings) as bare, Apart(Llama, gguf_of(model, precision), *settings) as llama:
            for _ in range(ROUNDS + 1):
                before = bare.call("speeds", prompt, OUTPUT_TOKENS)
                await asyncio.sleep(_SETTLE_S)
                ours, quick = await speeds(service.host, question), await speeds(quick_host, quick_question)
                rounds.append((ours, quick, before, llama.call("speeds", prompt, OUTPUT_TOKENS)))
        measured = np.array(rounds[1:])  # the first round is a warm-up
        for stage, index, row in ("prefill", 0, 0), ("quick prefill", 0, 1), ("decode", 1, 0):
            app, loop, peer = measured[:, [row, 2, 3], index].T
            print(
                f"{model.name} {precision} {stage}: app {np.median(app):.0f}, bare loop {np.median(loop):.0f}, "
                f"llama.cpp {np.median(peer):.0f} tok/s; against the loop {_ratio(app / loop)}, "
                f"against llama.cpp {_ratio(app / peer)}",
                flush=True,
            )
        peaks = (format_bytes(peak_memory_bytes(host.worker_pid or 0) or 0) for host in (service.host, quick_host))
        print("{} {} peak memory: {}, with quick prefill {}".format(model.name, precision, *peaks), flush=True)
    await quick_host.close()


def profile(model: Model) -> None:
    """Print the three operators that take the most prefill time, at each precision."""
    for precision in KINDS:
        with Apart(Profiled, converted(model, "cpu", precision), inference_threads(), DEFAULT_CONTEXT) as runtime:
            shares = runtime.call("shares", list(range(PROMPT_TOKENS)))
        largest = ", ".join(f"{operator} {share:.0%}" for operator, share in shares[:3])
        print(f"{model.name} {precision} prefill, by operator: {largest}", flush=True)


async def agreement(service: Service, model: Model) -> None:
    """Print how often each quantised model predicts the fp32 model's next token, along the 8-bit model's replies."""
    writer, settings = converted(model, "cpu", "int8"), (inference_threads(), 256)
    prompter = Prompter(writer)
    prompts = [prompter.encode([Message("user", question)]) for question in QUESTIONS]
    with Apart(Bare, writer, *settings) as peer:
        replies = [(prompt, peer.call("reply", prompt, REPLY_TOKENS)) for prompt in prompts]

    def predictions(make: type, *arguments: object) -> list[int]:
        with Apart(make, *arguments) as peer:
            return [token for pair in replies for token in peer.call("predictions", *pair)]

    exact = predictions(Bare, converted(model, "cpu", "fp32"), *settings)
    for precision in KINDS:
        folder, shares = str(converted(model, "cpu", precision)), []
        for is_quick in False, True:
            choice = Choice(folder, "cpu", context=256, backend="direct", quick_prefill=is_quick)
            plan = await Planner(service.library, service.devices).plan_for(choice)
            shares.append(np.equal(exact, predictions(Loop, plan.load)).mean())
        theirs = np.equal(exact, predictions(Llama, gguf_of(model, precision), *settings)).mean()
        print(
            f"{model.name} {precision} agreement of {len(exact)} tokens: app {shares[0]:.1%}, with quick prefill "
            f"{shares[1]:.1%}, llama.cpp {theirs:.1%}",
            flush=True,
        )


def _ratio(ratios: list[float]) -> str:
    low, middle, high = statistics.quantiles(ratios)
    return f"{middle:.2f} (quartiles {low:.2f} to {high:.2f})"


async def main(name: str, *parts: str) -> None:
    async with Service() as service:
        model = service.library.find(name)
        if "speed" in parts or not parts:
            await speed(service, model)
        if "profile" in parts or not parts:
            profile(model)
        if "agreement" in parts or not parts:
            await agreement(service, model)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
