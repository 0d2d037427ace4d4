"""Run the tiny model of each family through a chat of two turns, and compare its logits with transformers'.

    python -m tests.support.families DEVICE NAME/KIND/PRECISION...

It prints what it saw as JSON. It has a process of its own, because a GPU's provider cannot be unloaded again.
"""

import asyncio
import dataclasses
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from engine.case import Image
from engine.inference.plan import Choice
from engine.inference.planner import Planner
from engine.models.tiny import write_tiny_checkpoint
from engine.prompt.images import cut
from engine.service import Service
from engine.worker import protocol
from tests.reference import families
from tests.support import ROOT
from tests.support.gguf_files import QUANTISED_TYPES, write_gguf
from tests.support.worker import Worker

CONTEXT, CHUNK_TOKENS = 256, 32
QUANTISED = "quantised"  # the name of one more model: see `write_quantised`
FP16_BOUND = 0.1  # for logits that spread about 1, where a wrong window or rotation is off by 1 or more


def on_device(device, runs):
    command = [sys.executable, "-m", "tests.support.families", device, *runs]
    done = subprocess.run(command, cwd=ROOT, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


def wrong_on_gpu(runs):
    """Return what was seen of the runs that miss the bound, or whose second turn read the first one again."""
    seen = on_device("gpu:0", runs)
    assert list(seen) == runs
    return {
        run: each
        for run, each in seen.items()
        if not (
            each["logit_error"] < FP16_BOUND and each["token_error"] < FP16_BOUND and each["read_again"] <= CHUNK_TOKENS
        )
    }


async def plan_for(source, device, precision):
    async with Service() as service:
        model = await service.add(source, device, lambda _: None, precision=precision)
        return await Planner(service.library, service.devices).plan_for(
            Choice(model.name, device, None, CONTEXT, backend="direct")
        )


def tiles_for(plan, folder):
    """Return the picture's tiles, cut as the checkpoint's image processor says. A projector has no such settings."""
    if not (form := plan.folder.traits.images):
        return []
    processor = json.loads((folder / "preprocessor_config.json").read_bytes())
    form = replace(form, least_tokens=1, most_tokens=processor.get("max_soft_tokens", form.most_tokens))
    tiles, start = [], families.IMAGE_AT + 1
    for tile in cut(Image("noise.png", families.picture()), form).tiles:
        tiles.append(protocol.Tile(start, *tile))
        start = tiles[-1].end + 1
    return tiles


def two_turns(plan, folder):
    """The first prompt ends otherwise than the second goes on, as when a template rewrites the last reply."""
    with np.load(folder / "expected.npz") as expected:
        tokens, logits = expected["tokens"].tolist(), expected["logits"]
    prompt, following = tokens[: 1 - len(logits)], tokens[1 - len(logits) :]
    load, tiles = plan.load, tiles_for(plan, folder)
    if load.binding.is_gpu:  # the runtime then refuses a graph that has a node for the CPU
        options = load.session_options | {"session.disable_cpu_ep_fallback": "1"}
        load = dataclasses.replace(load, overlay={"model": {"decoder": {"session_options": options}}})
    worker = Worker(load)
    runner = worker.backend._runner
    runner.chunk_tokens = min(runner.chunk_tokens, CHUNK_TOKENS)

    def turn(chat, written):
        worker.generate(chat, max_tokens=1, keep=True, tiles=tiles, chunk_tokens=CHUNK_TOKENS)
        return np.array([worker.prompt_logits, *(worker.backend.write([token])[0] for token in written)])

    first = [*prompt[:-20], 9, 9, 9]
    worker.generate(first, max_tokens=5, keep=True, tiles=tiles, chunk_tokens=CHUNK_TOKENS)
    reply = worker.reply
    again = turn(first, reply[:-1])
    seen = turn(prompt, following)[:, : families.KEPT]
    return {
        "logit_error": float(abs(seen - logits).max()),
        "token_error": float((again.max(-1) - again[range(len(reply)), reply]).max()),
        "read_again": len(first) - worker.reused,
    }


def write_quantised(folder):
    """Write a Llama with every type of quantised tensor. It is expected to match that file once dequantised."""
    write_tiny_checkpoint(checkpoint := folder / "source", hidden_size=256, head_dim=64, spread=0.05)
    write_gguf(folder / "gguf" / f"{folder.name}.gguf", checkpoint, QUANTISED_TYPES)
    exact = write_gguf(folder / "exact.gguf", checkpoint, QUANTISED_TYPES, is_dequantised=True)
    worker, tokens = Worker(asyncio.run(plan_for(exact, "cpu", "fp32")).load), families.TOKENS
    worker.generate(tokens[: families.PROMPT_TOKENS], max_tokens=1, keep=True)
    logits = [worker.prompt_logits, *(worker.backend.write([token])[0] for token in tokens[families.PROMPT_TOKENS :])]
    np.savez(folder / "expected.npz", tokens=tokens, logits=np.array(logits)[:, : families.KEPT])


def main(device, *runs):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        unpacked, seen = families.unpack(Path(scratch)), {}
        for run in runs:
            name, kind, precision = run.split("/")
            if name == QUANTISED:
                write_quantised(unpacked / name)
            plan = asyncio.run(plan_for(families.source(unpacked, name, kind), device, precision))
            seen[run] = two_turns(plan, unpacked / name)
    print(json.dumps(seen), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
