"""Run the tiny model of each family through a chat of two turns, and hold its logits to transformers'.

    python -m tests.support.families DEVICE KIND PRECISION NAME...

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
from engine.inference.plan import Choice, Planner
from engine.prompt.images import cut
from engine.service import Service
from engine.worker import protocol
from tests.reference import families
from tests.support import ROOT
from tests.support.worker import Worker

CONTEXT, CHUNK_TOKENS = 256, 32


def on_device(device, kind, precision, names):
    command = [sys.executable, "-m", "tests.support.families", device, kind, precision, *names]
    done = subprocess.run(command, cwd=ROOT, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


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


def main(device, kind, precision, *names):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        unpacked, seen = families.unpack(Path(scratch)), {}
        for name in names:
            plan = asyncio.run(plan_for(families.source(unpacked, name, kind), device, precision))
            seen[name] = two_turns(plan, unpacked / name)
    print(json.dumps(seen), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
