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
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from benchmarks import files, filler, random_model
from benchmarks.apart import Apart
from benchmarks.direct import ProfiledLoop
from engine.inference.host import ModelHost
from engine.inference.plan import Choice, Planner
from engine.lab.bench import without_shortcuts
from engine.service import Service

ROUNDS, PROMPT_TOKENS, OUTPUT_TOKENS = 7, 512, 128
SAMPLING: dict[str, dict[str, Any]] = {"greedy": {"temperature": 0}, "sampled": {"temperature": 0.8}}


def model_of(shape: str) -> Path:
    if not (folder := files() / f"random-{shape}-webgpu").exists():
        random_model.write_onnx(random_model.SHAPES[shape], "webgpu", folder)
    return folder


def llama_speeds(shape: str) -> tuple[float, float]:
    """Return llama.cpp's speeds of prefill, and of decode after the prompt. It samples no token."""
    if not (file := files() / f"random-{shape}.gguf").exists():
        random_model.write_gguf(random_model.SHAPES[shape], file)

    def measure(*workload: object) -> float:
        command = ["llama-bench", "-m", file, "-fa", 1, "-r", 5, "-o", "json", *workload]
        done = subprocess.run(list(map(str, command)), capture_output=True, check=True)
        return float(np.median(json.loads(done.stdout)[0]["samples_ts"]))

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
    """Print how many dispatches a chunk and a token take, and the GPU's time in each kind of kernel."""
    choice = Choice(str(model_of(shape)), "gpu:0", backend="direct")
    load = (await Planner(service.library, service.devices).plan_for(choice)).load
    for stage, tokens in ("prefill", min(PROMPT_TOKENS, load.binding.longest_chunk_tokens or 512)), ("decode", 1):
        with tempfile.TemporaryDirectory() as scratch, Apart(ProfiledLoop, load, scratch) as loop:
            events = loop.call("events", tokens, 0 if tokens > 1 else PROMPT_TOKENS)
        counts, times_us = Counter[str](), Counter[str]()
        for event in (event for event in events if event["cat"] == "Api"):
            counts[kernel := event["name"].rpartition("&")[2]] += 1
            times_us[kernel] += event["dur"]
        print(f"{shape} {stage}: {counts.total()} dispatches, {times_us.total() / 1000:.2f} ms in kernels")
        for kernel, time_us in times_us.most_common(12):
            print(f"  {kernel}: {counts[kernel]} dispatches, {time_us / 1000:.2f} ms")


async def main(shape: str, *parts: str) -> None:
    async with Service() as service:
        if "speed" in parts or not parts:
            await speed(service, shape)
        if "profile" in parts or not parts:
            await profile(service, shape)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
