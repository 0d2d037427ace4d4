"""Measure how a GGUF file does on the CPU: its conversion, its accuracy and its speed.

    python -m benchmarks.gguf_files FILE [conversion|agreement|speed]

`speed` needs llama.cpp's `llama-bench` on the PATH. The models are added to a data folder that is deleted afterwards.
"""

import asyncio
import contextlib
import hashlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from benchmarks import QUESTIONS, case, filler
from benchmarks.apart import Apart
from benchmarks.direct import Loop
from benchmarks.report import MAIN
from engine.case import Message
from engine.inference.plan import Choice
from engine.inference.planner import Planner
from engine.lab.bench import without_shortcuts
from engine.models.entries import Model
from engine.prompt.prompter import Prompter
from engine.providers.usage import inference_threads, peak_memory_bytes
from engine.service import Service

ROUNDS, PROMPT_TOKENS, OUTPUT_TOKENS, REPLY_TOKENS, CONTEXT = 5, 16, 64, 50, 512


def conversion(file: Path, scratch: Path) -> None:
    """Time the whole command `models add` against a copy of the file that is then hashed."""
    for _ in range(3):
        began_s = time.perf_counter()
        with Path(shutil.copyfile(file, scratch / "copy")).open("rb") as copy:
            hashlib.file_digest(copy, "sha256")
        copied_s, peak = time.perf_counter(), 0
        command = [sys.executable, str(MAIN), "models", "add", str(file), "--device", "cpu"]
        environment = os.environ | {"DMLCHAT_HOME": str(scratch / "added")}
        with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as adding:
            while adding.poll() is None:
                with contextlib.suppress(psutil.Error):
                    peak = peak_memory_bytes(adding.pid) or peak
                time.sleep(0.05)
        assert adding.returncode == 0
        ours_s, plain_s = time.perf_counter() - copied_s, copied_s - began_s
        print(f"{file.name}: {ours_s:.1f} s against {plain_s:.1f} s, {ours_s / plain_s:.2f}; peak {peak >> 20} MB")
        (scratch / "copy").unlink()
        shutil.rmtree(scratch / "added")


async def agreement(service: Service, model: Model, file: Path) -> None:
    """Print how often the model predicts the same token as the dequantised file at fp32, along its own replies."""
    prompter, replies = Prompter(model.path), []
    for question in QUESTIONS:
        outcome = await service.ask(case(model.name, question, context=CONTEXT, max_tokens=REPLY_TOKENS, logprobs=0))
        replies.append((prompter.encode([Message("user", question)]), [each.id for each in outcome.logprobs]))
    await service.host.unload()
    predicted = []
    for each in model, await service.add(file, "cpu", lambda _: None, precision="fp32"):
        choice = Choice(each.name, "cpu", context=CONTEXT, force=True, backend="direct")
        with Apart(Loop, (await Planner(service.library, service.devices).plan_for(choice)).load) as loop:
            predicted.append([token for pair in replies for token in loop.call("predictions", *pair)])
    print(
        f"{file.name}: {np.equal(predicted[0], predicted[1]).mean():.1%} of {len(predicted[0])} tokens agree",
        flush=True,
    )


async def speed(service: Service, model: Model, file: Path) -> None:
    """Let the app, through its host and worker, and llama-bench take turns at decoding."""
    service.host.options.adjust, rounds = without_shortcuts, []
    bench = ["llama-bench", "-m", str(file), "-t", str(inference_threads()), "-p", "0", "-n", str(OUTPUT_TOKENS)]
    for _ in range(ROUNDS + 1):
        outcome = await service.ask(filler(model.name, PROMPT_TOKENS, context=CONTEXT, max_tokens=OUTPUT_TOKENS))
        theirs = await asyncio.to_thread(subprocess.run, [*bench, "-r", "1", "-o", "json"], capture_output=True)
        rounds.append((outcome.tokens_per_second or 0, json.loads(theirs.stdout)[0]["avg_ts"]))
    ours, peer = np.median(rounds[1:], axis=0)  # the first round is a warm-up
    ratio = statistics.median(app / llama for app, llama in rounds[1:])
    print(f"{file.name}: decode {ours:.1f} against {peer:.1f} tok/s, {ratio:.2f}", flush=True)


async def main(file: Path, *parts: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["DMLCHAT_HOME"] = str(Path(scratch, "home"))
        if "conversion" in parts or not parts:
            conversion(file, Path(scratch))
        async with Service() as service:
            model = await service.add(file, "cpu", lambda _: None)
            if "speed" in parts or not parts:
                await speed(service, model, file)
            if "agreement" in parts or not parts:
                await agreement(service, model, file)


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]), *sys.argv[2:]))
