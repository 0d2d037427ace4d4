"""The backend that runs a model on plain ONNX Runtime, with one KV cache that stays on the device."""

import importlib
from typing import Any

import numpy as np
import onnxruntime as ort

from engine.worker import protocol, sessions
from engine.worker.backends.direct.runner import Runner
from engine.worker.backends.interface import Backend, CacheCopy, Draw, Logits

_RUNNERS = {"in_memory": "InMemoryRunner", "queued": "QueuedRunner", "compiled": "CompiledRunner"}
_GREEDY = Draw(1, 1.0, 1.0, None)
_REWRITTEN_TOKENS = 16  # at a prompt's end, which a template may write otherwise once the reply follows them
_MOST_SNAPSHOTS = 4  # which reach back over the last two prompts


class DirectBackend(Backend):
    """Keeps track of the position in the cache, and leaves the device to its Runner.

    A rewind of a KV cache costs nothing. A recurrent state cannot be rewound, so it is saved near each prompt's end,
    and a rewind goes back to the latest such snapshot.
    """

    runtime, native_library = sessions.RUNTIME, sessions.NATIVE_LIBRARY

    def __init__(self) -> None:
        self._runner: Runner
        self._position = self._limit = 0
        self._stepped: int | None = None  # the token that `step` chose last, which the model has yet to see
        self._snapshots: dict[int, dict[str, Any]] = {}  # by position
        self._snapshot_at: list[int] = []

    @property
    def alignment_tokens(self) -> int:  # type: ignore[override]
        return self._runner.chunk_tokens if self._runner.aligns_chunks else 1

    def load(self, request: protocol.Load) -> str:
        assert request.loop
        ort.set_default_logger_severity(0 if request.capture else 3)
        module = importlib.import_module(f"{__package__}.{request.loop.kind}")
        self._runner = getattr(module, _RUNNERS[request.loop.kind])(request, request.loop)
        self.checks_guesses = self._runner.checks_guesses and not request.loop.carried
        self.most_drawn_from = 0 if request.loop.host_table else self._runner.most_drawn_from
        return str(self._runner.device_type)

    def activate(self, adapter_file: str | None) -> None:
        adapter = ort.AdapterFormat.read_adapter(adapter_file) if adapter_file else None
        parameters = adapter.get_parameters() if adapter else {}
        self._runner.set_adapter({name: np.array(value.numpy()) for name, value in parameters.items()})

    def begin(self, search: dict[str, Any], prompt: list[int] | None) -> None:
        if (length := search["max_length"]) > (context := self._runner.loop.context):
            raise ValueError(f"max_length ({length}) is greater than the model's context_length ({context}).")
        self._limit = length
        self.rewind(0)
        self.expect(0, [])

    def rewind(self, position: int) -> int:
        if image := self._whole_image_at(position):
            position = image.start
        if self._runner.loop.carried and position != self._position:
            self._snapshots = {at: states for at, states in self._snapshots.items() if at <= position}
            self._runner.set_states(self._snapshots.get(position := max(self._snapshots, default=0)))
        self._position, self._stepped = position, None
        return position

    def copy_cache(self, position: int, most_bytes: int) -> CacheCopy | None:
        starts = [cache[:, :, :position] for cache in self._runner.caches()]
        states = (state for snapshot in self._snapshots.values() for state in snapshot.values())
        if not starts or (size_bytes := sum(each.nbytes for each in (*starts, *states))) > most_bytes:
            return None
        tiles = self._runner.feeder.tiles
        return CacheCopy(size_bytes, ([start.copy() for start in starts], dict(self._snapshots), tiles))

    def restore_cache(self, copy: CacheCopy) -> None:
        starts, snapshots, self._runner.feeder.tiles = copy.content
        for cache, start in zip(self._runner.caches(), starts, strict=True):
            cache[:, :, : start.shape[2]] = start
        self._snapshots, self._position = dict(snapshots), -1  # the recurrent states belong to no position now

    def expect(self, prompt_tokens: int, tiles: list[protocol.Tile]) -> None:
        self._runner.feeder.tiles, ends = tiles, (prompt_tokens - _REWRITTEN_TOKENS, prompt_tokens)
        self._snapshot_at = [end - end % self.alignment_tokens for end in ends if self._runner.loop.carried]

    def chunk_tokens(self, asked: int | None) -> int:
        position = self._position
        if image := self._whole_image_at(position):
            return image.end - position
        size = self._runner.chunk_tokens - position % self.alignment_tokens
        images = (tile.start for tile in self._runner.feeder.tiles if self._runner.reads_whole_images)
        return min(
            [size, asked or size, *(stop - position for stop in (*self._snapshot_at, *images) if stop > position)]
        )

    def read(self, tokens: list[int]) -> None:
        read = self._runner.read_image if self._whole_image_at(self._position) else self._runner.read
        self._runner.feeder.see(self._position, self._position + len(tokens))
        read(tokens, self._advance(len(tokens)))
        if self._position in self._snapshot_at:
            self._snapshots[self._position] = self._runner.states()
            self._snapshots = dict(sorted(self._snapshots.items())[-_MOST_SNAPSHOTS:])

    def write(self, tokens: list[int]) -> Logits:
        return self._runner.write(tokens, self._advance(len(tokens)))

    def step(self) -> int:
        if self._stepped is None:
            self._stepped = int(self.logits().argmax())
        elif self.most_drawn_from:
            self._stepped = self.run_ahead(self._stepped, _GREEDY, 1)[0] % self._runner.vocabulary
        else:
            self._stepped = int(self.write([self._stepped]).argmax())
        return self._stepped

    def run_ahead(self, token: int, draw: Draw, most: int) -> list[int]:
        count = min(most, self._runner.batch_tokens)
        return self._runner.run_ahead(token, self._advance(count), draw, count)

    def logits(self) -> Logits:
        return self._runner.logits()

    def is_done(self) -> bool:
        return self._position + 1 >= self._limit

    def end(self) -> None:
        """The cache belongs to the loaded model, so there is nothing to free."""

    def _whole_image_at(self, position: int) -> protocol.Tile | None:
        """Return the image at a position, if its tokens see each other and so have to be read in one go."""
        tiles = self._runner.feeder.tiles if self._runner.reads_whole_images else []
        return next((tile for tile in tiles if tile.start <= position < tile.end), None)

    def _advance(self, count: int) -> int:
        """Return the position of the next `count` tokens. A GPU would write past its buffers without an error."""
        start, self._position = self._position, self._position + count
        if self._position > self._limit:
            raise ValueError(f"{self._position:,} tokens do not fit the context of {self._limit:,}.")
        return start
