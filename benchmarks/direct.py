"""The backend `direct` without the worker around it, for a process of its own."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from engine.worker import protocol
from engine.worker.backends import open_backend

_RUNS = 4


class ProfiledLoop:
    """A loaded model with ONNX Runtime's profiler switched on."""

    def __init__(self, load: protocol.Load, scratch: str) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        options = load.session_options | {"enable_profiling": True, "profile_file_prefix": str(Path(scratch, "run"))}
        self._backend: Any = open_backend("direct")
        self._backend.load(dataclasses.replace(load, overlay={"model": {"decoder": {"session_options": options}}}))

    def events(self, tokens: int, start: int) -> list[dict[str, Any]]:
        """Return the profiler's events for the last of a few runs over this many tokens."""
        runner = self._backend._runner
        for _ in range(_RUNS):
            (runner.read if tokens > 1 else runner.write)([5] * tokens, start)
        events = json.loads(Path(runner.session.end_profiling()).read_bytes())
        kernels = [event for event in events if event["cat"] == "Api"] or [e for e in events if e["cat"] == "Node"]
        return kernels[-len(kernels) // _RUNS :]


class Loop:
    """A loaded model that predicts tokens."""

    def __init__(self, load: protocol.Load) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        self._backend: Any = open_backend("direct")
        self._backend.load(load)

    def predictions(self, prompt: list[int], reply: list[int]) -> list[int]:
        """Return the likeliest token at each position of `reply`, from the graph that reads prompts."""
        runner = self._backend._runner
        runner.session = runner.reader
        return [int(token) for token in runner.write(prompt + reply[:-1], 0)[-len(reply) :].argmax(-1)]
