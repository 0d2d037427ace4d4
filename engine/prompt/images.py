"""Cut an image into the tiles that a model's vision tower takes, and write the text that stands for it in a prompt.

Each style follows its model's image processor in transformers.
"""

import base64
import functools
import hashlib
import io
import math
from typing import Any, NamedTuple

import numpy as np
from PIL import Image as pillow

from engine.case import Image
from engine.models.traits import ImageFormat
from engine.prompt.image_files import decode

_LANCZOS, _BILINEAR, _BICUBIC = pillow.Resampling.LANCZOS, pillow.Resampling.BILINEAR, pillow.Resampling.BICUBIC


class Tile(NamedTuple):
    """A part of an image: its size in tokens, a hash of its pixels, and the tower's inputs as .npz in Base64."""

    rows: int
    columns: int
    key: str
    inputs: str


class Cut(NamedTuple):
    """An image's tiles, and the text before, between and after them."""

    tiles: list[Tile]
    texts: list[str]


@functools.lru_cache(maxsize=8)
def cut(image: Image, form: ImageFormat) -> Cut:
    picture, step = decode(image), form.patch * form.merged
    match form.style:
        case "smolvlm":
            pictures, texts = _in_squares(picture, form)
        case "gemma3":
            pictures = [picture.resize((form.tile, form.tile), _BILINEAR)]
            texts = ["\n\n<start_of_image>", "<end_of_image>\n\n"]
        case "gemma4":
            scale = math.sqrt(form.most_tokens * step**2 / (picture.width * picture.height))
            pictures, texts = [_scaled(picture, scale, math.floor, form)], ["<|image>", "<image|>"]
        case "qwen3_5":
            tokens = math.prod(round(side / step) for side in picture.size)
            allowed = min(max(tokens, form.least_tokens), form.most_tokens)
            scale = 1 if allowed == tokens else math.sqrt(allowed * step**2 / (picture.width * picture.height))
            pictures = [
                _scaled(picture, scale, round if scale == 1 else math.floor if allowed < tokens else math.ceil, form)
            ]
            texts = ["<|vision_start|>", "<|vision_end|>"]
    return Cut([_tile(each, form) for each in pictures], texts)


def _scaled(picture: pillow.Image, scale: float, rounding: Any, form: ImageFormat) -> pillow.Image:
    """Scale a picture to a whole number of tokens on each side."""
    step = form.patch * form.merged
    width, height = (step * min(max(1, rounding(side * scale / step)), form.most_tokens) for side in picture.size)
    return picture.resize((width, height), _BICUBIC)


def _in_squares(picture: pillow.Image, form: ImageFormat) -> tuple[list[pillow.Image], list[str]]:
    """Return SmolVLM's squares, row by row, and then the whole picture as one more."""
    side, mark, squares, texts = form.tile, "<fake_token_around_image>", [], []
    width = height = edge = form.longest_edge or side
    if form.longest_edge:
        shorter = int(edge / (max(picture.size) / min(picture.size)))
        shorter = max(1, shorter + shorter % 2)
        width, height = (edge, shorter) if picture.width >= picture.height else (shorter, edge)
        picture = picture.resize((width, height), _LANCZOS)
    else:
        picture = picture.resize((edge, edge), _LANCZOS)
    longer = math.ceil(edge / side)
    shorter = max(1, math.ceil(int(longer * side / (max(width, height) / min(width, height))) / side))
    columns, rows = (longer, shorter) if width >= height else (shorter, longer)
    picture = picture.resize((columns * side, rows * side), _LANCZOS)
    for row, column in np.ndindex((rows, columns) if longer > 1 else (0, 0)):
        squares.append(picture.crop((column * side, row * side, (column + 1) * side, (row + 1) * side)))
        texts.append("\n" * bool(row and not column) + f"{mark}<row_{row + 1}_col_{column + 1}>")
    texts += ["\n\n" * bool(squares) + f"{mark}<global-img>", mark]
    return [*squares, picture.resize((side, side), _LANCZOS)], texts


def _tile(picture: pillow.Image, form: ImageFormat) -> Tile:
    """List the patches so that those which make one token follow each other."""
    patch, merged = form.patch, form.merged
    rows, columns = (side // (patch * merged) for side in (picture.height, picture.width))
    places = np.indices((rows * merged, columns * merged)).reshape(2, rows, merged, columns, merged)
    y, x = places.swapaxes(2, 3).reshape(2, -1)
    pixels = np.asarray(picture)[: rows * merged * patch, : columns * merged * patch]
    patches = pixels.reshape(rows * merged, patch, columns * merged, patch, 3)[y, :, x].reshape(len(y), -1)
    table_rows, shares = _positions(y, x, form)
    np.savez(
        data := io.BytesIO(),
        pixels=patches,
        places=np.stack([y, x], 1).astype(np.float32),
        position_rows=table_rows.astype(np.int32),
        position_shares=shares.astype(np.float32)[..., None],
    )
    key = hashlib.sha256(b"%d " % rows + patches.tobytes()).hexdigest()[:32]
    return Tile(rows, columns, key, base64.b64encode(data.getvalue()).decode())


def _positions(y: Any, x: Any, form: ImageFormat) -> tuple[Any, Any]:
    """Return, for each patch, the rows of the table of positions that are added to it, and their shares."""
    last = form.positions - 1
    if form.style == "gemma4":  # it has a table for each axis
        return np.stack([x.clip(0, last), y.clip(0, last) + form.positions], 1), np.ones((len(y), 2))
    # The table is a square grid, which is stretched over the picture. Most towers take only pictures that it fits.
    rows, shares = np.zeros((len(y), 1), int), np.ones((len(y), 1))
    for index in y, x:
        below, beyond = np.divmod(index * last / max(1, index.max()), 1)
        neighbours = np.stack([below, np.minimum(below + 1, last)], 1).astype(int)
        rows = (rows[:, :, None] * form.positions + neighbours[:, None]).reshape(len(y), -1)
        shares = (shares[:, :, None] * np.stack([1 - beyond, beyond], 1)[:, None]).reshape(len(y), -1)
    return rows, shares
