"""The measurements behind docs/performance.md. Each runs in the data folder that DMLCHAT_HOME names."""

from typing import Any

from engine.case import Case, Message, ModelRef, Options

STORY = "Tell me a long story about a lighthouse."


def case(model: str, prompt: str = STORY, adapter: str | None = None, device: str = "cpu", **options: Any) -> Case:
    messages = [Message("user", prompt)]
    return Case(model=ModelRef(model), device=device, adapter=adapter, messages=messages, options=Options(**options))
