"""What the backend `direct` needs of a provider's loop, and the parts that those loops share."""

import math
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from engine.shared_types import STATE_HEADER, Buffer, Loop, StoredTensor
from engine.worker import protocol, sessions
from engine.worker.backends.direct.feeding import Feeder
from engine.worker.backends.interface import Draw, Logits

CHUNK_TARGET_S = 0.5  # a quarter of the time after which Windows resets a GPU


class Runner(ABC):
    """Runs a model's graphs at any position of one KV cache. What lies at and after that position is overwritten."""

    device_type: str  # as GenAI would report it
    chunk_tokens: int  # the most that `read` takes next; it follows the measured speed
    aligns_chunks = False
    checks_guesses = False
    most_drawn_from = 0
    batch_tokens = 0  # the most that `run_ahead` takes next

    def __init__(self, request: protocol.Load, loop: Loop) -> None:
        self.loop, self.vocabulary, self._binding = loop, loop.logits.shape[-1], request.binding
        self._settings = {"enable_mem_pattern": False} | request.session_options
        with zipfile.ZipFile(loop.graphs) as archive:
            self._graphs = {name: archive.read(name) for name in archive.namelist()}
        self.feeder, self.reads_whole_images = Feeder(loop, self._open_tower), "image" in self._graphs

    @abstractmethod
    def set_adapter(self, tensors: dict[str, Any]) -> None:
        """Give these values to the graph's LoRA inputs, and switch the others off."""

    @abstractmethod
    def read(self, tokens: list[int], start: int) -> None:
        """Read a chunk of a prompt that begins at the position `start`, and return once the device has finished."""

    @abstractmethod
    def read_image(self, tokens: list[int], start: int) -> None:
        """Read all tokens of one image with the graph "image", in which they see each other."""

    @abstractmethod
    def write(self, tokens: list[int], start: int) -> Logits:
        """Run one token, or several if `checks_guesses`, and return a row of float32 logits for each."""

    @abstractmethod
    def logits(self) -> Logits:
        """Return the float32 logits that follow the token that was run last."""

    def states(self) -> dict[str, Any]:
        """Return a copy of the recurrent states, in the host's memory."""
        return {state.name: self._fetch_state(state) for state in self.loop.carried.values()}

    def set_states(self, states: dict[str, Any] | None) -> None:
        """Go back to what `states` returned, or with None to the start of a text."""
        for state in self.loop.carried.values():
            self._set_state(state, states[state.name] if states else zeros_for(state))

    def caches(self) -> list[Any]:
        """Return the KV caches themselves as arrays, or none if they are not in the host's memory."""
        return []

    def run_ahead(self, token: int, start: int, draw: Draw, count: int) -> list[int]:
        """Take `count` steps from `token` without leaving the device, and return the tokens that they chose."""
        raise NotImplementedError

    @abstractmethod
    def _fetch_state(self, state: Buffer) -> Any: ...

    @abstractmethod
    def _set_state(self, state: Buffer, values: Any) -> None: ...

    @abstractmethod
    def _open_tower(self) -> Any: ...

    def _open(self, graph: str, settings: dict[str, Any], plugin_options: dict[str, str] | None = None) -> Any:
        folder = self.loop.weights_folder
        return sessions.open_session(self._graphs[graph], folder, self._binding, settings, plugin_options)

    def _kept_buffers(self, length: int, allocate: Callable[[Buffer], Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Allocate the recurrent states, and the KV caches with room for `length` tokens.

        Return the buffers by the names of the graph's inputs, and by those of its outputs.
        """
        caches = {
            name: Buffer(c.name, c.dtype, [*c.shape[:2], length, c.shape[3]]) for name, c in self.loop.caches.items()
        }
        kept = caches | self.loop.carried
        inputs = {name: allocate(buffer) for name, buffer in {each.name: each for each in kept.values()}.items()}
        return inputs, {output: inputs[buffer.name] for output, buffer in kept.items()}

    def _padded_lora(self, tensors: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        """Yield a value for each of a GPU's LoRA inputs. Zeros fill up a lower rank, which changes no result."""
        for buffer in self.loop.lora:
            padded = np.zeros(buffer.shape, buffer.dtype)
            if (tensor := tensors.get(buffer.name)) is not None:
                padded[: tensor.shape[0], : tensor.shape[1]] = tensor
            yield buffer.name, padded


def zeros_for(buffer: Buffer, width: int = 0) -> Any:
    """Return zeros of a buffer's shape. `width` is the number of tokens, for one of the FedInputs."""
    return np.zeros([size or width for size in buffer.shape], buffer.dtype)


def read_stored(loop: Loop, tensor: StoredTensor) -> Any:
    file, count = Path(loop.weights_folder, tensor.location), math.prod(tensor.shape)
    return np.fromfile(file, tensor.dtype, count, offset=tensor.offset).reshape(tensor.shape)


def state_for(tokens: list[int], start: int, width: int) -> Any:
    """Return a GPU's input for tokens that are padded to `width`. No token sees the padding, which comes after it."""
    state = np.zeros(STATE_HEADER + 2 * width, np.int32)
    state[:3] = start + width - 1, start + width, len(tokens) - 1
    state[STATE_HEADER::2][: len(tokens)], state[STATE_HEADER + 1 :: 2] = tokens, range(start, start + width)
    return state


def slots_for(width: int) -> Any:
    return np.arange(STATE_HEADER, STATE_HEADER + 2 * width, 2, dtype=np.int32)[None]


def next_chunk_tokens(size: int, tokens: int, seconds: float, shortest: int, longest: int) -> int:
    """Return the size for the chunks that follow one of `tokens`, which took `seconds` while the size was `size`.

    Time grows at most in step with the tokens, so a chunk of the new size should take CHUNK_TARGET_S or less. A short
    chunk is inefficient, so it lowers the size only if it was itself too slow.
    """
    fitting = 2 ** math.floor(math.log2(max(1, tokens * CHUNK_TARGET_S / max(seconds, 1e-6))))
    return int(min(longest, max(shortest, fitting, size if seconds <= CHUNK_TARGET_S else 0)))


def round_up(count: int, step: int) -> int:
    return -(-count // step) * step
