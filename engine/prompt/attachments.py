"""Read a text file, a document or an image into a message. It is copied, so the chat does not depend on the file."""

import contextlib
import itertools
import re
from collections.abc import Sequence
from pathlib import Path

import msgspec

from engine.base.errors import UserError
from engine.base.files import Decoded, decode_text, read_limited
from engine.base.markdown import fenced
from engine.case import Image, Message
from engine.prompt.documents.isolation import DocumentReader, Kind

FILE_LIMIT_BYTES = 32 * 2**20
TEXT_LIMIT_CHARACTERS = 1_000_000
MOST_PAGES = 500
MOST_ATTACHMENTS = 20
_OFFICE_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # a zip, and the container of the old formats
_PAGE_SUFFIXES = (".html", ".htm", ".xhtml")
_WHOLE_PAGE = re.compile(r"<(!doctype html|html|body)\b", re.IGNORECASE)
_IMAGE_START = re.compile(
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|....ftyp(avif|hei|mif)", re.DOTALL
)
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".heic", ".heif")


class Attachment(msgspec.Struct, frozen=True, omit_defaults=True):
    """A file that was attached to a message: its name, and the text that was read from it or its image."""

    name: str
    text: str
    encoding: str | None = None  # the code page that the file was read in, unless it was Unicode
    image: bytes | None = None  # the content of an image's file, which has no text
    path: str | None = None  # where the file was
    page_starts: tuple[int, ...] = ()  # where in the text each page of a PDF, or each slide, begins

    @property
    def pages(self) -> list[tuple[int | None, str]]:
        """The number and the text of each page. A file without pages is one text, which has no number."""
        spans = itertools.pairwise((*self.page_starts, len(self.text)))
        return [(number, self.text[start:end]) for number, (start, end) in enumerate(spans, 1)] or [(None, self.text)]

    @property
    def notice(self) -> str | None:
        """What to tell the user about a file whose encoding had to be guessed."""
        if not self.encoding:
            return None
        return f"{self.name} was read as {self.encoding}. If some of its letters look wrong, save it as UTF-8."


def read_attachment(path: Path) -> Attachment:
    """Read a file, or raise a UserError that says why it cannot be attached."""
    name, data = name_of(path), _bytes_of(path)
    if _is_image(path, data):
        return image_attachment(name, data)
    with DocumentReader() as reader:
        return _document(path, data, reader)


def read_document(path: Path, reader: DocumentReader) -> Attachment:
    """Read the text of one of many files, or raise a UserError that says why it has none."""
    if has_image_name(path) or _is_image(path, data := _bytes_of(path)):
        raise UserError(f"{name_of(path)} is an image, which has no text to search. Attach it to a message instead.")
    return _document(path, data, reader)


def has_image_name(path: Path) -> bool:
    return path.suffix.lower() in _IMAGE_SUFFIXES


def image_attachment(name: str, data: bytes) -> Attachment:
    """Return the content of an image's file as an attachment, or raise a UserError. A large one is scaled down."""
    from engine.prompt.image_files import checked_image  # slow to import, and the window starts without it

    return Attachment(name, "", image=checked_image(Image(name, data)).data)


def name_of(path: Path) -> str:
    return _encodable(path.name)


def require_few(count: int) -> None:
    """Raise a UserError if `count` files are too many for one message."""
    if count > MOST_ATTACHMENTS:
        raise UserError(f"A message takes at most {MOST_ATTACHMENTS} files, not {count}. Attach fewer.")


def with_attachments(prompt: str, attachments: Sequence[Attachment]) -> str:
    """Return one message with the files in code blocks and then the prompt, since small models heed the end best."""
    files = (
        f"File: {attachment.name}\n{fenced(attachment.text)}" for attachment in attachments if attachment.image is None
    )
    return "\n\n".join(filter(None, (*files, prompt)))


def user_message(prompt: str, attachments: Sequence[Attachment]) -> Message:
    """Return the message that a model gets for a prompt with its files and images."""
    images = tuple(Image(each.name, each.image) for each in attachments if each.image is not None)
    return Message("user", with_attachments(prompt, attachments), images)


def _bytes_of(path: Path) -> bytes:
    if not path.is_file():
        cause = "is a folder. Attach the files in it" if path.is_dir() else "is not a file. Check the path"
        raise UserError(f"{path} {cause}.")
    with path.open("rb") as stream:
        return read_limited(stream, FILE_LIMIT_BYTES, name_of(path))


def _is_image(path: Path, data: bytes) -> bool:
    return bool(_IMAGE_START.match(data)) or has_image_name(path)


def _document(path: Path, data: bytes, reader: DocumentReader) -> Attachment:
    def text_as(kind: Kind, content: bytes) -> str:
        return _encodable(reader.text_of(kind, content, name, MOST_PAGES, TEXT_LIMIT_CHARACTERS))

    name, suffix, code_page = name_of(path), path.suffix.lower(), None
    starts: tuple[int, ...] = ()
    if (is_pdf := data.startswith(b"%PDF-") or suffix == ".pdf") or data.startswith(_OFFICE_STARTS):
        text, starts = _joined_pages(text_as("pdf" if is_pdf else "office", data))
    else:
        text, code_page = _plain_text(data, name)
        if suffix in _PAGE_SUFFIXES and _WHOLE_PAGE.search(text):  # a fragment or a template is source code
            text = text_as("page", text.encode(errors="replace"))
    if not text.strip():
        raise UserError(f"{name} is empty. Use a file that has text in it.")
    if len(text) > TEXT_LIMIT_CHARACTERS:
        raise UserError(f"{name} has over {TEXT_LIMIT_CHARACTERS:,} characters, the limit. Use a part of it.")
    place = _encodable(str(path.absolute()))
    return Attachment(name, text.strip("\n").rstrip(), code_page, path=place, page_starts=starts)


def _joined_pages(text: str) -> tuple[str, tuple[int, ...]]:
    """Return a document's text with an empty line between its pages, and where each page begins."""
    if not text.endswith("\f"):
        return text, ()
    pages = [page.strip() and f"{page.strip()}\n\n" for page in text.split("\f")[:-1]]
    return "".join(pages).rstrip(), tuple(itertools.accumulate(map(len, pages[:-1]), initial=0))


def _plain_text(data: bytes, name: str) -> Decoded:
    with contextlib.suppress(UserError):
        # A binary file may happen to decode, but its padding gives it away as a run of NULs.
        if "\0\0" not in (decoded := decode_text(data, name)).text:
            return decoded
    raise UserError(f"{name} is neither text nor a PDF, an Office file or an image. Save it as one of those.")


def _encodable(text: str) -> str:
    """Replace lone surrogates, which file names and PDFs can contain but UTF-8 cannot encode."""
    return text.encode(errors="replace").decode()
