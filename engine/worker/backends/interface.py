"""What a backend must do: load a model, activate an adapter, read tokens into a KV cache, and step.

Sampling, the rules that end a reply, and matching a prompt against the cache are written once, above this interface.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from engine.worker import protocol

Logits = Any  # a numpy array; this module is imported before numpy is


@dataclass(frozen=True)
class Draw:
    """A way of choosing tokens that is simple enough for a device to follow by itself. A top-k of 1 is greedy."""

    top_k: int
    top_p: float
    temperature: float
    numbers: Any  # from 0 to 1: a random number for the token at each position


@dataclass(frozen=True)
class CacheCopy:
    """The start of a KV cache, in the host's memory. Only the backend that made it can read `content`."""

    size_bytes: int
    content: Any


class Backend(ABC):
    """Runs one model, with one sequence of tokens at a time."""

    runtime: str  # the name and the version of what runs the model
    native_library: str  # on Windows, the DLL that creates the DirectML device
    chooses_tokens = False  # `step` follows the search options, so a reply needs no sampler of ours
    checks_guesses = False  # `write` takes several tokens
    most_drawn_from = 0  # the highest top-k that `run_ahead` can follow
    shortest_chunk_tokens = 1  # a shorter chunk of a prompt would be computed differently
    alignment_tokens = 1  # chunks begin at multiples of this, so that a kept cache equals a new one

    @abstractmethod
    def load(self, request: protocol.Load) -> str:
        """Load the model, and return the type of device that the runtime says it is on."""

    @abstractmethod
    def activate(self, adapter_file: str | None) -> None:
        """Use this LoRA adapter, or none, for the sequences that begin from now on."""

    @abstractmethod
    def begin(self, search: dict[str, Any], prompt: list[int] | None) -> None:
        """Begin a sequence with an empty KV cache, in the place of the last one. Nothing is read yet.

        `prompt` is None for a sequence that will serve several prompts.
        """

    @abstractmethod
    def rewind(self, position: int) -> int | None:
        """Forget the tokens from `position` on, or from a little earlier, and return where `read` will continue.

        Return None if the cache cannot be rewound.
        """

    def copy_cache(self, position: int, most_bytes: int) -> CacheCopy | None:
        """Return a copy of the cache up to `position`, or None if that is larger than allowed or cannot be made."""
        return None

    def restore_cache(self, copy: CacheCopy) -> None:
        """Put a copy back into the cache. `rewind` has to follow."""
        raise NotImplementedError

    def expect(self, prompt_tokens: int, tiles: list[protocol.Tile]) -> None:
        """Learn the length and the images of the prompt that is about to be read."""
        if tiles:
            raise NotImplementedError("This backend cannot read images.")

    @abstractmethod
    def chunk_tokens(self, asked: int | None) -> int | None:
        """Return how many tokens to `read` next, or None for all. `asked` is what the app proposed."""

    @abstractmethod
    def read(self, tokens: list[int]) -> None:
        """Run the model over a chunk of a prompt, and add it to the cache."""

    @abstractmethod
    def write(self, tokens: list[int]) -> Logits:
        """Add a token that the caller chose, and any guesses of the next ones. Return a row of logits for each."""

    @abstractmethod
    def step(self) -> int:
        """Choose the next token, greedily unless `chooses_tokens`, and add it to the sequence."""

    def run_ahead(self, token: int, draw: Draw, most: int) -> list[int]:
        """Add `token`, and return up to `most` more that the device chose. All but the last of those are added too."""
        raise NotImplementedError

    @abstractmethod
    def logits(self) -> Logits:
        """Return the last position's logits from the model's latest run, as float32 and before any penalty."""

    @abstractmethod
    def is_done(self) -> bool:
        """Return whether `step` can add no more, because the context is full or the model has ended its text."""

    @abstractmethod
    def end(self) -> None:
        """End the sequence, and free its KV cache if that is the sequence's own."""
