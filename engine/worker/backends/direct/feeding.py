"""What a model needs from the host besides its tokens: images' embeddings and positions, and rows of a large table."""

import base64
import functools
import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from engine.shared_types import FedInput, Loop
from engine.worker.protocol import Tile

_IN_AN_IMAGE = -1


class Feeder:
    """`open_tower` is called for the first image, so that a chat without images never loads the vision tower."""

    def __init__(self, loop: Loop, open_tower: Callable[[], Any]) -> None:
        self.tiles: list[Tile] = []  # of the prompt that is being read
        self._names, self._tower = {each.name for each in loop.fed}, functools.cache(open_tower)
        self._features: dict[str, Any] = {}  # by each tile's key
        self._table = [
            np.memmap(Path(loop.weights_folder, each.location), each.dtype, "r", each.offset, tuple(each.shape))
            for each in loop.host_table
        ]

    def see(self, start: int, end: int) -> None:
        """Run the vision tower on the tiles between these positions, and forget the others."""
        self._features = {
            tile.key: self._features[tile.key] if tile.key in self._features else self._encode(tile)
            for tile in self._tiles_in(start, end)
        }

    def inputs(self, tokens: list[int], start: int, width: int) -> tuple[list[int], dict[str, Any]]:
        """Return the tokens as the graph takes them, and its FedInputs padded to `width`. Call `see` first.

        Where there is no image, FEATURES is left out, as the graph then ignores its values.
        """
        if not self._names:
            return tokens, {}
        ids, positions, fed = np.array(tokens), np.arange(start, start + len(tokens)), dict[str, Any]()
        for tile in self._tiles_in(start, start + len(tokens)):
            features, is_own = self._features[tile.key], (positions >= tile.start) & (positions < tile.end)
            rows = fed.setdefault(FedInput.FEATURES, np.zeros((len(tokens), features.shape[1]), np.float32))
            rows[is_own], ids[is_own] = features[positions[is_own] - tile.start], _IN_AN_IMAGE
        if FedInput.SHIFTS in self._names:
            fed[FedInput.SHIFTS] = self._shifts(positions)
        if FedInput.LOOKED_UP in self._names:
            fed[FedInput.LOOKED_UP] = self._look_up(ids.clip(0))  # an image's tokens count as the padding token
        return ids.tolist(), {name: np.pad(rows, ((0, width - len(rows)), (0, 0)))[None] for name, rows in fed.items()}

    def _tiles_in(self, start: int, end: int) -> list[Tile]:
        return [tile for tile in self.tiles if tile.start < end and tile.end > start]

    def _encode(self, tile: Tile) -> Any:
        with np.load(io.BytesIO(base64.b64decode(tile.inputs))) as given:
            feeds = {each.name: given[each.name][None] for each in self._tower().get_inputs()}
        return self._tower().run(None, feeds | {"pixels": feeds["pixels"].astype(np.float32)})[0][0]

    def _shifts(self, positions: Any) -> Any:
        """An image takes only as many positions as its longer side has tokens, and counts its rows and columns."""
        shifts = np.zeros((len(positions), 3), np.int32)
        for tile in self.tiles:
            shifts[positions >= tile.end] -= tile.rows * tile.columns - max(tile.rows, tile.columns)
            index = positions[is_own := (positions >= tile.start) & (positions < tile.end)] - tile.start
            shifts[is_own] += np.stack([0 * index, *np.divmod(index, tile.columns)], 1) - index[:, None]
        return shifts

    def _look_up(self, ids: Any) -> Any:
        rows = self._table[0][ids].astype(np.float32)
        if len(self._table) > 1:
            rows = (rows - 128) * self._table[1][ids][..., None]
        return rows.reshape(len(ids), -1)
