"""Compare the app's speed on WebGPU with the untuned runtime's, and its logits at each step with the CPU's.

    python -m benchmarks.gpu [MODEL]

The untuned runtime is a bare loop on WebGPU with the 4-bit graph that is made for the CPU: fp32, and no graph capture.
Without MODEL, the weights are random, in the shape of SmolLM2-360M.
"""

import asyncio
import sys
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import converted, files, filler
from benchmarks.apart import Apart
from benchmarks.bare import Bare
from engine.case import Case
from engine.inference.plan import Choice, Planner
from engine.inference.worker_client import WorkerClient
from engine.lab.bench import without_shortcuts
from engine.models.names import DEFAULT_CONTEXT
from engine.models.tiny import write_tiny_checkpoint
from engine.providers.usage import inference_threads
from engine.service import Service
from engine.worker import protocol

ROUNDS, PROMPT_TOKENS, OUTPUT_TOKENS = 7, 512, 128
SHAPE: dict[str, Any] = {
    "vocab_size": 49152,
    "hidden_size": 960,
    "intermediate_size": 2560,
    "num_hidden_layers": 32,
    "num_attention_heads": 15,
    "num_key_value_heads": 5,
    "head_dim": 64,
    "max_position_embeddings": 8192,
}


def random_model(service: Service) -> str:
    """Add a model with random weights to the library, and return its name."""
    if not (source := files() / "random-360M").exists():
        write_tiny_checkpoint(source, spread=0.02, **SHAPE)
    return service.library.add(source, None, "int4", "cpu", lambda _: None).name


async def trace(service: Service, question: Case, file: Path) -> tuple[list[int], list[int]]:
    """Return the prompt's and the reply's tokens from a worker that is loaded as chat's is. Logits go to `file`."""
    plan = await Planner(service.library, service.devices).plan_for(Choice.of(question), safety_checks=True)
    request, worker = (await plan.prepare(question)).request, WorkerClient(lambda _: None)
    try:
        await worker.load(plan.load, plan.device, service.devices.devices)
        traced = await worker.request(
            protocol.Trace(request.tokens, OUTPUT_TOKENS, request.search, str(file)), protocol.Traced
        )
    finally:
        worker.kill()
    return request.tokens, traced.tokens


async def main(name: str | None = None) -> None:
    async with Service() as service:
        model, settings = service.library.find(name or random_model(service)), (inference_threads(), DEFAULT_CONTEXT)
        plain = converted(model, "cpu", "int4")
        question = filler(str(converted(model, "webgpu", "int4")), PROMPT_TOKENS, "gpu:0", max_tokens=OUTPUT_TOKENS)
        prompt, reply = await trace(service, question, file := files() / "logits.npy")
        with Apart(Bare, plain, *settings) as cpu:
            wanted, found = cpu.call("logits", prompt, reply), np.load(file)
        print(
            f"logits of {len(reply)} steps against the CPU's: "
            f"correlation {np.corrcoef(wanted.flat, found.flat)[0, 1]:.4f}, "
            f"largest difference {abs(wanted - found).max():.3f} in a range of {np.ptp(wanted):.1f}, "
            f"the same token in {np.mean(wanted.argmax(-1) == found.argmax(-1)):.0%}"
        )
        service.host.options.adjust, rounds = without_shortcuts, []
        with Apart(Bare, plain, *settings, "webgpu") as bare:
            for _ in range(ROUNDS + 1):
                outcome = await service.ask(question)
                assert outcome.first_token_seconds and outcome.device, outcome.error
                ours = len(prompt) / outcome.first_token_seconds, outcome.tokens_per_second
                rounds.append((ours, bare.call("speeds", prompt, OUTPUT_TOKENS)))
        print(outcome.device)
        for stage, (app, untuned) in zip(("prefill", "decode"), np.array(rounds[1:]).T, strict=True):
            print(
                f"{stage}: app {np.median(app):.0f}, untuned {np.median(untuned):.0f} tok/s, "
                f"ratio {np.median(app / untuned):.2f}"
            )


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
