"""The benchmarks behind docs/performance.md, and the helpers that they share.

Each is run with `python -m benchmarks.NAME`, and finds its models in the data folder that DMLCHAT_HOME names.
"""

import tempfile
from pathlib import Path
from typing import Any

from engine.base import paths
from engine.case import Case, Message, ModelRef, Options
from engine.models.entries import Model

STORY = "Tell me a long story about a lighthouse."
QUESTIONS = (
    "Tell me a long story about a lighthouse.",
    "Explain how vaccines work.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "What caused the First World War?",
    "Give me a recipe for lentil soup.",
    "Write a letter asking for a day off.",
    "Why is the sky blue?",
    "Plan a weekend in Rome.",
    "Compare cats and dogs as pets.",
    "How does a bank make money?",
    "Describe the water cycle.",
    "Write a poem about autumn.",
)


def case(model: str, prompt: str = STORY, adapter: str | None = None, device: str = "cpu", **options: Any) -> Case:
    """Return a Case with one user message. Further keyword arguments are fields of Options."""
    messages, given = [Message("user", prompt)], Options(**options)
    return Case(
        model=ModelRef(model), backend="direct", device=device, adapter=adapter, messages=messages, options=given
    )


def filler(model: str, prompt_tokens: int, device: str = "cpu", **options: Any) -> Case:
    """Return a Case whose prompt is `prompt_tokens` tokens of filler text. It runs on the backend `direct`."""
    given = Options(**options)
    return Case(model=ModelRef(model), backend="direct", device=device, prompt_tokens=prompt_tokens, options=given)


def files() -> Path:
    """Return the folder where the benchmarks cache converted models. Delete it after changing the converter."""
    (folder := paths.home() / "benchmarks").mkdir(parents=True, exist_ok=True)
    return folder


def converted(model: Model, provider: str, precision: Any) -> Path:
    """Return the folder of the model as converted for this provider and precision, converting it on first use."""
    # Imported here to keep onnx out of the bare loop's process, which imports this package and has its memory measured.
    from engine.models.convert import convert

    assert model.entry.checkpoint, f"{model.name} has no checkpoint to convert."
    if not (folder := files() / f"{model.name}-{provider}-{precision}").exists():
        with tempfile.TemporaryDirectory(dir=files()) as scratch:
            convert(model.home / model.entry.checkpoint, made := Path(scratch, "model"), provider, precision)
            made.rename(folder)
    return folder
