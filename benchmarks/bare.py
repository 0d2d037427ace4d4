"""The bare loop: generation as the runtime's own examples write it, with none of the app's code, as a baseline."""

import json
import os
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np


class Bare:
    """A model that is loaded directly in the runtime, and decodes greedily."""

    def __init__(self, folder: Path, threads: int, context: int, **session: Any) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime_genai as og  # only in the process that is measured, and after telemetry is switched off

        session["intra_op_num_threads"] = threads
        config = og.Config(str(folder))
        config.overlay(json.dumps({"model": {"decoder": {"session_options": session}}}))
        config.clear_providers()
        self._og, self._model, self._context = og, og.Model(config), context

    def speeds(self, prompt: list[int], steps: int) -> tuple[float, float]:
        """Return the prefill speed and the decode speed in tokens per second. The first token counts as prefill."""
        started_s = time.perf_counter()
        generator = self._begin(prompt, min_length=self._context)
        generator.generate_next_token()
        first_s = time.perf_counter()
        for _ in range(steps - 1):
            generator.generate_next_token()
            generator.get_next_tokens()
        return len(prompt) / (first_s - started_s), (steps - 1) / (time.perf_counter() - first_s)

    def reply(self, prompt: list[int], steps: int) -> list[int]:
        """Return the tokens of the model's reply, up to `steps` of them."""
        generator = self._begin(prompt)
        while not generator.is_done() and generator.token_count() < len(prompt) + steps:
            generator.generate_next_token()
        return [int(token) for token in generator.get_sequence(0)[len(prompt) :]]

    def predictions(self, prompt: list[int], reply: list[int]) -> list[int]:
        """Return the model's likeliest token at each position of `reply`, given the tokens before that position."""
        return [int(token) for token in self.logits(prompt, reply).argmax(-1)]

    def logits(self, prompt: list[int], reply: list[int]) -> Any:
        """Return the float32 logits that predict each position of `reply`, with one row for each."""
        return self._begin(prompt + reply[:-1]).get_output("logits")[0, -len(reply) :].astype(np.float32)

    def _begin(self, prompt: list[int], **search: Any) -> Any:
        params = self._og.GeneratorParams(self._model)
        params.set_search_options(max_length=self._context, do_sample=False, **search)
        generator = self._og.Generator(self._model, params)
        generator.append_tokens(prompt)
        return generator


class Profiled(Bare):
    """A bare model with ONNX Runtime's profiler switched on."""

    def __init__(self, folder: Path, threads: int, context: int) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        super().__init__(folder, threads, context, enable_profiling=str(Path(self._scratch.name, "profile")))

    def shares(self, prompt: list[int]) -> list[tuple[str, float]]:
        """Return each operator's share of the prefill time, largest first. This unloads the model.

        The output layer is left out, because the app runs it for the last token only.
        """
        for _ in range(5):
            self._begin(prompt)
        del self._model  # the runtime writes the profile when the model is freed
        times = Counter[str]()
        for event in json.loads(next(Path(self._scratch.name).iterdir()).read_bytes()):
            if event["cat"] == "Node" and "lm_head" not in event["name"]:
                times[event["args"]["op_name"]] += event["dur"]
        return [(operator, time / times.total()) for operator, time in times.most_common()]
