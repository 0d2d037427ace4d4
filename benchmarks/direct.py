"""The backend `direct` without the worker around it, for a process of its own."""

import dataclasses
import os
import re
import statistics
import time
import timeit
from collections import Counter
from pathlib import Path
from typing import Any

from engine.worker import protocol
from engine.worker.backends import open_backend

_STEPS = 32


class Loop:
    """A loaded model, driven through its provider's Runner."""

    def __init__(self, load: protocol.Load) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        backend: Any = open_backend("direct")
        backend.load(load)
        self._runner = backend._runner

    def predictions(self, prompt: list[int], reply: list[int]) -> list[int]:
        """On the CPU, return the likeliest token at each position of `reply`, from the graph that reads prompts."""
        self._runner.session = self._runner.reader
        return [int(token) for token in self._runner.write(prompt + reply[:-1], 0)[-len(reply) :].argmax(-1)]

    def chunk_ms(self, tokens: int) -> float:
        return 1000 * statistics.median(timeit.repeat(lambda: self._runner.read([5] * tokens, 0), number=1, repeat=7))

    def step_ms(self, position: int) -> tuple[float, float]:
        """On WebGPU, return how long the CPU takes to queue a step, and how long the step takes."""
        self._runner.write([5], position)
        step, began_s = self._runner._feed([5], position, 1), time.perf_counter()
        for _ in range(_STEPS):
            step.run()
        queued_s = time.perf_counter()
        self._runner.logits()
        return 1000 * (queued_s - began_s) / _STEPS, 1000 * (time.perf_counter() - began_s) / _STEPS


class LoggedLoop(Loop):
    """A model on WebGPU whose verbose log goes to a file."""

    def __init__(self, load: protocol.Load, log: Path) -> None:
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
        self._log, options = log, load.session_options | {"log_severity_level": 0}
        overlay = {"model": {"decoder": {"session_options": options}}}
        super().__init__(dataclasses.replace(load, overlay=overlay, capture=True))

    def dispatches(self, tokens: int) -> Counter[str]:
        """Count by kernel the dispatches of the first run over this many tokens."""
        before = self._log.stat().st_size
        (self._runner.read if tokens > 1 else self._runner.write)([5] * tokens, 0)
        return Counter(re.findall(r'Starting program "(\w+)', self._log.read_bytes()[before:].decode(errors="replace")))
