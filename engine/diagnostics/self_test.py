"""A built-in model that runs in a second, for when the question is whether anything works on a device."""

import tempfile
from pathlib import Path

from engine.case import Case, Message, ModelRef, Options
from engine.models.library import Library
from engine.models.tiny import write_tiny_checkpoint
from engine.providers.devices import CPU

NAME = "self-test"
PROMPT = "Self-test 188"  # each of its greedy tokens wins by far more than fp16 can blur; a test holds it to that
TOKENS = 6
_FILLER = ["zz"]  # makes the vocabulary even: on DirectML, 0.3.0 and 0.4.0 cannot cast an odd number of fp16 logits


def self_test_case(device: str) -> Case:
    options = Options(context=64, max_tokens=TOKENS, temperature=0, seed=0)
    return Case(model=ModelRef(NAME), device=device, options=options, messages=[Message("user", PROMPT)])


class SelfTestLibrary(Library):
    """Made anew each time, in a temporary folder: it takes milliseconds, and can then never be stale or damaged."""

    def __init__(self) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="dmlchat-", ignore_cleanup_errors=True)
        super().__init__(Path(self._scratch.name, "models"))
        write_tiny_checkpoint(source := Path(self._scratch.name, NAME), extra_tokens=_FILLER)
        self.add(source, NAME, "fp32", CPU, lambda _: None)

    def close(self) -> None:
        self._scratch.cleanup()
