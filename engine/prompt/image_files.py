"""Check an image for a message, and decode it as a person would see it."""

import functools
import io
import warnings

from PIL import Image as pillow
from PIL import ImageOps

from engine.base.errors import UserError
from engine.case import Image

MOST_PIXELS = 120_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # some of the others are read by running a program
_KEPT_BYTES, _KEPT_SIDE = 2 * 2**20, 2560  # no model looks closer, and a Case stays small


def checked_image(image: Image) -> Image:
    """Return an image as a message keeps it, or raise a UserError that says why not. A large one is scaled down."""
    picture = decode(image)
    if len(image.data) <= _KEPT_BYTES and max(picture.size) <= _KEPT_SIDE:
        return image
    picture.thumbnail((_KEPT_SIDE, _KEPT_SIDE), pillow.Resampling.LANCZOS)
    picture.save(data := io.BytesIO(), "JPEG", quality=92)
    return Image(image.name, data.getvalue())


@functools.lru_cache(maxsize=32)
def preview(data: bytes, most_side: int) -> bytes:
    """Return a small copy of an image as a PNG, to show it as the model sees it."""
    (picture := decode(Image("The image", data))).thumbnail((most_side, most_side), pillow.Resampling.LANCZOS)
    picture.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def decode(image: Image) -> pillow.Image:
    """Return an image upright and in RGB, with white where it is transparent."""
    try:
        with warnings.catch_warnings(action="ignore"):  # of a size, for which we have a limit of our own
            picture: pillow.Image = pillow.open(io.BytesIO(image.data), formats=_FORMATS)
            if picture.width * picture.height > MOST_PIXELS:
                raise pillow.DecompressionBombError
            picture = ImageOps.exif_transpose(picture)
            if picture.mode.startswith("I;16"):  # which would otherwise be clipped to white
                picture = picture.convert("I").point(lambda value: value / 257)
            return pillow.alpha_composite(pillow.new("RGBA", picture.size, "white"), picture.convert("RGBA")).convert(
                "RGB"
            )
    except pillow.DecompressionBombError as error:
        raise UserError(
            f"{image.name} has over {MOST_PIXELS // 10**6} million pixels, the limit. Scale it down."
        ) from error
    except (OSError, ValueError, SyntaxError, TypeError, EOFError) as error:
        raise UserError(
            f"{image.name} is damaged, or is an image in a format that cannot be read, such as HEIC. "
            "Save it as JPEG or PNG, and attach that."
        ) from error
