"""The self-test: a tiny built-in model that runs in a second, and shows whether a device works at all."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from engine.case import Case, Message, ModelRef, Options
from engine.models.library import Library
from engine.models.tiny import write_tiny_checkpoint
from engine.providers.devices import CPU

NAME = "self-test"
# With this prompt, each greedy token leads the runner-up by far more than fp16's rounding error. A test checks that.
PROMPT = "Self-test 188"
TOKENS = 6
# This token makes the vocabulary's size even. On DirectML, GenAI 0.3.0 and 0.4.0 cannot cast an odd number of fp16
# logits.
_FILLER = ["zz"]


def self_test_case(device: str) -> Case:
    """Return the Case that runs the self-test on `device`. It is greedy, so every device should give one reply."""
    options = Options(context=64, max_tokens=TOKENS, temperature=0, seed=0)
    return Case(model=ModelRef(NAME), device=device, options=options, messages=[Message("user", PROMPT)])


class SelfTestLibrary(Library):
    """A temporary model library that holds only the self-test model. Call `close` to delete it.

    The model is generated each time. That takes milliseconds, and means that it can never be stale or damaged.
    """

    def __init__(self, prefix: str = "dmlchat-") -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix=prefix, ignore_cleanup_errors=True)
        super().__init__(Path(self._scratch.name, "models"))
        write_tiny_checkpoint(source := Path(self._scratch.name, NAME), extra_tokens=_FILLER)
        self.add(source, NAME, "fp32", CPU, lambda _: None)

    def close(self) -> None:
        self._scratch.cleanup()


@contextlib.contextmanager
def library_for(model: str, library: Library) -> Iterator[Library]:
    """Yield the library that holds a model: the user's, or a temporary one if it is the self-test model."""
    if model != NAME or library.get(model):
        yield library
    else:
        with contextlib.closing(SelfTestLibrary()) as temporary:
            yield temporary
