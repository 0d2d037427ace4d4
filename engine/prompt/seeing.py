"""Put a conversation's images into its prompt. Only a prompt that has one loads the image library."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from engine.base.errors import UserError
from engine.case import Image, Message
from engine.models.traits import ImageFormat

if TYPE_CHECKING:
    from engine.prompt.images import Cut, Tile

IMAGE_TOKEN = -1  # stands for each token of an image while a prompt is made
# For each style, what a chat template writes for an image, and the token that the vocabulary has for its embeddings.
_MARKS = {
    "smolvlm": ("<image>", "<image>"),
    "gemma3": ("<start_of_image>", "<image_soft_token>"),
    "gemma4": ("<|image|>", "<|image|>"),
    "qwen3_5": ("<|vision_start|><|image_pad|><|vision_end|>", "<|image_pad|>"),
}


def images_in(messages: Sequence[Message]) -> list[Image]:
    if any(message.images and message.role != "user" for message in messages):
        raise UserError("Only the user's messages can have images. Move them into one of those.")
    return [image for message in messages for image in message.images]


class Seeing:
    """How one model takes images. Without a format it cannot see, and its marks are empty."""

    def __init__(self, form: ImageFormat | None) -> None:
        self._form = form
        self.placeholder, self.token = _MARKS[form.style] if form else ("", "")

    def expand(self, prompt: str, images: list[Image], token: str) -> str:
        """Replace each placeholder in a rendered prompt with its image's text, in which `token` is repeated."""
        if not images:
            return prompt
        cuts = [self._cut(image) for image in images]
        first, *rests = prompt.split(self.placeholder)
        if len(rests) != len(cuts):
            raise UserError("The model's chat template dropped an image. Use another model, or correct the template.")
        pieces = [first]
        for cut, rest in zip(cuts, rests, strict=True):
            for text, tile in zip(cut.texts, cut.tiles, strict=False):
                pieces += [text, token * (tile.rows * tile.columns)]
            pieces += [cut.texts[-1], rest]
        return "".join(pieces)

    def tiles(self, tokens: list[int], images: list[Image]) -> list[tuple[int, Tile]]:
        """Return where each tile begins in a prompt. The prompt may have left the first of the `images` out."""
        runs = itertools.pairwise([0, *tokens])
        starts = [at for at, (before, token) in enumerate(runs) if token == IMAGE_TOKEN != before] if images else []
        newest_first = (tile for image in reversed(images) for tile in reversed(self._cut(image).tiles))
        return list(zip(reversed(starts), newest_first, strict=False))[::-1]

    def _cut(self, image: Image) -> Cut:
        if self._form is None:
            raise UserError(
                f"This model cannot see images, so it cannot answer about {image.name}. Choose one that is marked for "
                "vision ('dmlchat models list'). A GGUF model needs its mmproj file in its folder when it is added."
            )
        from engine.prompt.images import cut

        return cut(image, self._form)
