"""What the converter knows of a model that genai_config.json has no place for. It is kept beside that file."""

from pathlib import Path
from typing import Annotated, Literal

import msgspec

from engine.base.formats import JsonFormat

TRAITS_NAME = "dmlchat.json"
TRAITS_VERSION = 1
_Side = Annotated[int, msgspec.Meta(gt=0, le=4096)]
_Few = Annotated[int, msgspec.Meta(gt=0, le=64)]


class Sampling(msgspec.Struct, frozen=True, omit_defaults=True):
    """The settings that a model's makers recommend, named as a Case's options are."""

    temperature: Annotated[float, msgspec.Meta(ge=0, le=100)] | None = None
    top_k: Annotated[int, msgspec.Meta(ge=0)] | None = None
    top_p: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    min_p: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, msgspec.Meta(ge=0.1, le=10)] | None = None
    presence_penalty: Annotated[float, msgspec.Meta(ge=-2, le=2)] | None = None


class Defaults(msgspec.Struct, frozen=True):
    """What a model gets for the options that a Case leaves open: see engine.models.defaults."""

    context: int | None = None
    sampling: Sampling = Sampling()


class ImageFormat(msgspec.Struct, frozen=True, kw_only=True):
    """How an image is cut up for a model's vision tower. engine.prompt.images has the rules of each `style`."""

    style: Literal["smolvlm", "gemma3", "gemma4", "qwen3_5"]
    patch: _Few  # its side, in pixels
    merged: _Few  # the side of the square of patches that makes one token
    positions: Annotated[int, msgspec.Meta(gt=0, le=2**16)]  # how many position embeddings the tower has on each axis
    tile: _Side  # the side of an image or a tile in pixels, for a tower that takes only one size
    longest_edge: _Side | None = None  # to which an image is scaled before it is cut into tiles, if it is
    least_tokens: _Side = 1
    most_tokens: _Side = 1024


class Encoding(msgspec.Struct, frozen=True):
    """How an embedding model's states, of which there is one for each token, become the vector of a text."""

    pooling: Literal["mean", "first"]
    width: Annotated[int, msgspec.Meta(gt=0)]


class Traits(msgspec.Struct, frozen=True, kw_only=True):
    version: int = TRAITS_VERSION
    sampling: Sampling = Sampling()
    images: ImageFormat | None = None
    is_embedder: bool = False  # it was trained to make embeddings of texts
    encoding: Encoding | None = None  # of an encoder, which makes embeddings and cannot chat
    direct_context_length: Annotated[int, msgspec.Meta(gt=1)] | None = None  # if it is longer than GenAI's


_FORMAT = JsonFormat(Traits, TRAITS_VERSION)


def read_traits(folder: Path) -> Traits:
    return _FORMAT.read(folder / TRAITS_NAME) if (folder / TRAITS_NAME).is_file() else Traits()


def write_traits(folder: Path, traits: Traits) -> None:
    if traits != Traits():
        _FORMAT.write(folder / TRAITS_NAME, traits)
