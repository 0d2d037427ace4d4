"""Read the text of a Word, Excel or PowerPoint file, which is told by its content and not by its name."""

import csv
import datetime
import io
import zipfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from engine.base.errors import UserError
from engine.base.units import format_bytes

EXPANDED_LIMIT_BYTES = 256 * 2**20
Reader = Callable[[io.BytesIO], Iterable[str]]


def office_text(data: bytes, name: str, most_characters: int) -> str:
    """Return the text, or raise a UserError. Reading ends with the part that passes `most_characters`."""
    parts, size = list[str](), 0
    try:
        for part in _reader_for(data, name)(io.BytesIO(data)):
            parts.append(part)
            if (size := size + len(part)) > most_characters:
                break
    except UserError:
        raise
    except Exception as error:  # each library has errors of its own, and passes on those of its parsers
        if "password" in str(error).lower():
            raise _needs_password(name) from error
        raise UserError(f"{name} is damaged or incomplete. Open it and save it again, or use its text.") from error
    return "\n".join(parts)


def _reader_for(data: bytes, name: str) -> Reader:
    if not data.startswith(b"PK"):  # the container of the old formats, which names its parts in UTF-16
        if "EncryptedPackage".encode("utf-16-le") in data:
            raise _needs_password(name)
        if not any(part.encode("utf-16-le") in data for part in ("WordDocument", "PowerPoint Document")):
            return _workbook
        raise UserError(f"{name} is in Office's old format. Save it as .docx, .pptx or a PDF, and use that.")
    members = zipfile.ZipFile(io.BytesIO(data)).infolist()
    if sum(member.file_size for member in members) > EXPANDED_LIMIT_BYTES:
        raise UserError(f"{name} expands to over {format_bytes(EXPANDED_LIMIT_BYTES)}, the limit. Use a part of it.")
    folders = {member.filename.partition("/")[0] for member in members if "/" in member.filename}
    readers: dict[str, Reader] = {"word": _document, "ppt": _slides, "xl": _workbook}
    if b"opendocument.spreadsheet" in data[:200]:
        return _workbook
    if not (known := sorted(folders & readers.keys())):
        raise UserError(
            f"{name} is an archive, or a kind of document that cannot be read. Unpack it, or save it as "
            ".docx, .xlsx, .pptx or a PDF."
        )
    return readers[known[0]]


def _needs_password(name: str) -> UserError:
    return UserError(f"{name} is encrypted, and needs a password. Save a copy without one, and use that.")


def _document(file: io.BytesIO) -> Iterator[str]:
    import mammoth  # each of these libraries is slow to import

    from engine.prompt.documents.web_page import page_text

    without_pixels = mammoth.images.img_element(lambda _: {})
    yield page_text(mammoth.convert_to_html(file, convert_image=without_pixels, external_file_access=False).value)


def _workbook(file: io.BytesIO) -> Iterator[str]:
    """Yield each sheet's name, and then its rows as CSV. A formula gives the value that was saved with it."""
    from python_calamine import CalamineWorkbook

    workbook = CalamineWorkbook.from_filelike(file)
    for name in workbook.sheet_names:
        cells = ([_cell(value) for value in row] for row in workbook.get_sheet_by_name(name).to_python())
        if rows := [_csv(row) for row in cells if any(row)]:
            yield from (f"## Sheet: {name}", *rows, "")


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.15g}"  # as many digits as Excel shows, so that 0.1 + 0.2 is 0.3
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return str(value)


def _csv(cells: Iterable[str]) -> str:
    csv.writer(line := io.StringIO()).writerow(cells)
    return line.getvalue().rstrip("\r\n")


def _slides(file: io.BytesIO) -> Iterator[str]:
    from pptx import Presentation

    for number, slide in enumerate(Presentation(file).slides, 1):
        notes = slide.notes_slide.notes_text_frame if slide.has_notes_slide else None
        texts = [*_texts_in(slide.shapes), *([f"Notes: {notes.text}"] if notes and notes.text else [])]
        if texts := [text.replace("\v", "\n") for text in texts if text.strip()]:
            yield from (f"## Slide {number}", *texts)
        yield "\f"


def _texts_in(shapes: Any) -> Iterator[str]:
    for shape in shapes:
        if hasattr(shape, "shapes"):  # a group
            yield from _texts_in(shape.shapes)
        elif getattr(shape, "has_table", False):
            yield from (_csv(cell.text for cell in row.cells) for row in shape.table.rows)
        elif shape.has_text_frame:
            yield shape.text_frame.text
