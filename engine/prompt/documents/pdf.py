"""Read the text of a PDF file, with what was typed into its form fields."""

import contextlib
import logging
from typing import Any

import pypdfium2
import pypdfium2.raw as pdfium

from engine.base.errors import UserError

logging.getLogger("pypdfium2").setLevel(logging.ERROR)  # it warns of each kind of form that it reads only in part


def pdf_text(data: bytes, name: str, most_pages: int, most_characters: int) -> str:
    """Return the text of the pages, or raise a UserError. Reading ends with the page that passes `most_characters`."""
    pages: list[str] = []
    size = 0
    try:
        with contextlib.closing(pypdfium2.PdfDocument(data)) as document:
            document.init_forms()
            if len(document) > most_pages:
                raise UserError(f"{name} has {len(document):,} pages; the limit is {most_pages}. Use a part of it.")
            for page in document:
                pages.append(_page_text(document, page, len(pages)))
                if (size := size + len(pages[-1])) > most_characters:
                    break
    except pypdfium2.PdfiumError as error:
        if getattr(error, "err_code", None) in (pdfium.FPDF_ERR_PASSWORD, pdfium.FPDF_ERR_SECURITY):
            raise UserError(
                f"{name} is encrypted, and needs a password. Save or print a copy without one, and use that."
            ) from error
        raise UserError(f"{name} is damaged, or not a PDF. Save it again, or use its text.") from error
    if not any(pages):
        raise UserError(
            f"{name} has no text, as is usual for a scan or a drawing. Run a scan through text recognition (OCR) first."
        )
    return "".join(page.replace("\f", "\n") + "\f" for page in pages)


def _page_text(document: Any, page: Any, number: int) -> str:
    # Flattening makes the fields part of the page, which then has to be loaded again.
    if pdfium.FPDFPage_Flatten(page, pdfium.FLAT_NORMALDISPLAY) == pdfium.FLATTEN_SUCCESS:
        page.close()
        page = document[number]
    with contextlib.closing(page):
        text: str = page.get_textpage().get_text_range()
    # PDFium puts U+FFFE or U+0002 in the place of a hyphen at the end of a line.
    return text.replace("\r\n", "\n").replace("\ufffe", "-").replace("\x02", "-").strip()
