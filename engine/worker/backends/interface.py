"""What a backend must do: load a model, activate an adapter, read tokens into a KV cache, and step.

Sampling, the rules that end a reply, and matching a prompt against the cache are written once, above this interface.
"""

from abc import ABC, abstractmethod
from typing import Any

from engine.worker import protocol

Logits = Any  # a numpy array; this module is imported before numpy is


class Backend(ABC):
    """Runs one model, with one sequence of tokens at a time."""

    runtime: str  # the name and the version of what runs the model
    reads_in_chunks = True  # otherwise `read` takes the whole prompt, once

    @abstractmethod
    def load(self, request: protocol.Load) -> str:
        """Load the model, and return the type of device that the runtime says it is on."""

    @abstractmethod
    def activate(self, adapter_file: str | None) -> None:
        """Use this LoRA adapter, or none, for the sequences that begin from now on."""

    @abstractmethod
    def begin(self, search: dict[str, Any], prompt: list[int] | None) -> None:
        """Begin a sequence with an empty KV cache, in the place of the last one. Nothing is read yet.

        `prompt` is None for a sequence that will serve several prompts, and whose tokens the caller may draw itself.
        """

    @abstractmethod
    def rewind(self, position: int) -> bool:
        """Forget the tokens from `position` on, so that `read` continues there. Return False if the cache cannot."""

    @abstractmethod
    def read(self, tokens: list[int]) -> None:
        """Run the model over these tokens, and add them to the cache."""

    @abstractmethod
    def step(self) -> int:
        """Choose the next token by the sequence's search options, and add it to the sequence."""

    @abstractmethod
    def logits(self) -> Logits:
        """Return the last position's logits from the model's latest run, as float32 and before any penalty."""

    @abstractmethod
    def is_done(self) -> bool:
        """Return whether `step` can add no more, because the context is full or the model has ended its text."""

    @abstractmethod
    def end(self) -> None:
        """Free the sequence's KV cache."""
