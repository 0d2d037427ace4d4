"""Compare the two backends on WebGPU with each other and with llama.cpp on Vulkan, and profile the backend `direct`.

    python -m benchmarks.gpu SHAPE [speed|profile]

SHAPE is 360M or 3B, and the weights are random. llama.cpp takes part if `llama-bench` is on the PATH. Each ratio that
is printed is the median of the rounds' ratios.
"""

import asyncio
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from benchmarks import files, filler, random_model
from benchmarks.apart import Apart
from benchmarks.direct import LoggedLoop, Loop
from engine.inference.host import ModelHost
from engine.inference.plan import Choice
from engine.inference.planner import Planner
from engine.lab.bench import without_shortcuts
from engine.service import Service

ROUNDS, PROMPT_TOKENS, OUTPUT_TOKENS = 7, 512, 128
SAMPLING: dict[str, dict[str, Any]] = {"greedy": {"temperature": 0}, "sampled": {"temperature": 0.8}}


def model_of(shape: str) -> Path:
    return random_model.onnx_folder(shape, "webgpu")


def llama_speeds(shape: str) -> tuple[float, float]:
    """Return llama.cpp's speeds of prefill, and of decode after the prompt. It samples no token."""
    if not (file := files() / f"random-{shape}.gguf").exists():
        random_model.write_gguf(random_model.SHAPES[shape], file)

    def measure(*workload: object) -> float:
        command = ["llama-bench", "-m", file, "-fa", 1, "-r", 2 * ROUNDS, "-o", "json", *workload]
        done = subprocess.run(list(map(str, command)), capture_output=True, check=True)
        return float(np.median(json.loads(done.stdout)[0]["samples_ts"][ROUNDS:]))  # the first runs are far slower

    return measure("-p", PROMPT_TOKENS, "-n", 0), measure("-p", 0, "-n", OUTPUT_TOKENS, "-d", PROMPT_TOKENS)


async def speed(service: Service, shape: str) -> None:
    hosts = {backend: ModelHost(service.library, service.devices) for backend in ("direct", "genai")}
    speeds: dict[tuple[str, str], list[Any]] = {(backend, way): [] for backend in hosts for way in SAMPLING}
    try:
        for _ in range(ROUNDS + 1):
            for (backend, way), rounds in speeds.items():
                hosts[backend].options.adjust = without_shortcuts
                case = filler(str(model_of(shape)), PROMPT_TOKENS, "gpu:0", max_tokens=OUTPUT_TOKENS, **SAMPLING[way])
                outcome = await hosts[backend].run(replace(case, backend=backend))
                assert outcome.first_token_seconds and outcome.output_tokens == OUTPUT_TOKENS, outcome.error
                rounds.append((PROMPT_TOKENS / outcome.first_token_seconds, outcome.tokens_per_second))
    finally:
        for host in hosts.values():
            await host.close()
    print(outcome.device)
    llama = llama_speeds(shape) if shutil.which("llama-bench") else None
    for index, stage, way in (0, "prefill", "greedy"), (1, "decode", "greedy"), (1, "decode", "sampled"):
        direct, genai = (np.array(speeds[backend, way][1:])[:, index] for backend in hosts)  # after a warm-up
        line = f"{shape} {stage}, {way}: direct {np.median(direct):.0f}, genai {np.median(genai):.0f} tok/s"
        line += f"; against genai {np.median(direct / genai):.2f}"
        print(line + (f"; llama.cpp {llama[index]:.0f}, {np.median(direct) / llama[index]:.2f}" if llama else ""))


async def profile(service: Service, shape: str) -> None:
    """Print the dispatches of a token and of a chunk, and their times. The plug-in has no profiler for its kernels."""
    choice = Choice(str(model_of(shape)), "gpu:0", backend="direct")
    load = (await Planner(service.library, service.devices).plan_for(choice)).load
    longest = 16 if load.binding.longest_chunk_tokens else PROMPT_TOKENS
    with tempfile.TemporaryDirectory() as scratch, Apart(LoggedLoop, load, Path(scratch, "log")) as logged:
        for stage, tokens in ("a token", 1), ("a chunk", longest):
            counts = logged.call("dispatches", tokens)
            print(f"{shape}, {stage}: {counts.total()} dispatches: {dict(counts.most_common(9))}")
    with Apart(Loop, load) as loop:
        for tokens in sorted({min(size, longest) for size in (32, 128, 512)}):
            print(f"{shape}, a chunk of {tokens}: {loop.call('chunk_ms', tokens):.1f} ms")
        queuing_ms, step_ms = loop.call("step_ms", PROMPT_TOKENS)
        print(f"{shape}, a step without its choice: {step_ms:.2f} ms, while the CPU takes {queuing_ms:.2f} to queue it")


async def main(shape: str, *parts: str) -> None:
    async with Service() as service:
        if "speed" in parts or not parts:
            await speed(service, shape)
        if "profile" in parts or not parts:
            await profile(service, shape)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
