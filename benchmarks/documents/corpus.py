"""A folder of 200 documents in seven formats: the labelled ones, routine office records, and technical prose."""

import html
import itertools
import random
import zipfile
from pathlib import Path
from pydoc_data.topics import topics

import msgspec
import pptx
import xlsxwriter
from pptx.util import Cm
from PySide6.QtGui import QPdfWriter, QTextDocument

DOCUMENTS = 200
_FORMATS = "pdf", "docx", "xlsx", "pptx", "html", "md", "txt"
_WORD = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"'
# Their words are those of the questions, so that a search by words has to tell them apart.
_WHO = "The office", "The landlord", "Our bank", "The school", "The garage", "The insurer", "The board", "A supplier"
_DID = "asked about", "sent a reminder of", "approved", "put off", "complained about", "paid for", "will look into"
_WHAT = (
    *("the annual report", "the car park", "the water bill", "the fire doors", "the tax forms", "the new database"),
    *("the library's roof", "a trip abroad", "the party for guests", "the interest on the loan", "the broken tablets"),
    *("the work on the garden", "the money for equipment", "the date of the next update", "a notice for members"),
)


class Labelled(msgspec.Struct):
    question: str
    answer: str
    text: str


def labelled() -> list[Labelled]:
    data = Path(__file__).with_name("questions.toml").read_bytes()
    return msgspec.toml.decode(data, type=dict[str, list[Labelled]])["documents"]


def records(chance: random.Random, count: int) -> list[str]:
    """Return paragraphs such as minutes have."""

    def sentence() -> str:
        what = f"{chance.choice(_WHO)} {chance.choice(_DID)} {chance.choice(_WHAT)}"
        return f"{what} in week {chance.randint(1, 52)}, under reference {chance.randint(1000, 9999)}."

    return [" ".join(sentence() for _ in range(chance.randint(2, 5))) for _ in range(count)]


def write(folder: Path) -> list[Path]:
    """Fill a folder, and return the files of the labelled documents. No file's name gives its subject away."""
    chance, manual = random.Random(1), [topics[name] for name in sorted(topics)]
    texts = [[*each.text.splitlines(), *records(chance, 8)] for each in labelled()]
    texts += [[" ".join(part.split()) for part in text[:6000].split("\n\n")] for text in manual[: DOCUMENTS // 3]]
    texts += [records(chance, 12) for _ in range(DOCUMENTS - len(texts))]
    paths = [folder / f"d{number}.{kind}" for number, kind in zip(range(DOCUMENTS), itertools.cycle(_FORMATS))]
    for path, paragraphs in zip(paths, texts, strict=True):
        _write(path, paragraphs)
    return paths[: len(labelled())]


def _write(path: Path, paragraphs: list[str]) -> None:
    page = "<!DOCTYPE html><html><body>" + "".join(f"<p>{html.escape(text)}</p>" for text in paragraphs)
    match path.suffix:
        case ".pdf":
            (document := QTextDocument()).setHtml(page)
            document.print_(QPdfWriter(str(path)))
        case ".docx":
            body = "".join(f"<w:p><w:r><w:t>{html.escape(text)}</w:t></w:r></w:p>" for text in paragraphs)
            with zipfile.ZipFile(path, "w") as archive:
                archive.writestr("word/document.xml", f"<w:document {_WORD}><w:body>{body}</w:body></w:document>")
        case ".xlsx":
            with xlsxwriter.Workbook(path, {"strings_to_formulas": False}) as book:
                book.add_worksheet().write_column(0, 0, paragraphs)
        case ".pptx":
            slides = pptx.Presentation()
            for start in range(0, len(paragraphs), 3):
                box = slides.slides.add_slide(slides.slide_layouts[6]).shapes.add_textbox(0, 0, Cm(24), Cm(18))
                box.text = "\n".join(paragraphs[start : start + 3])
            slides.save(str(path))
        case _:
            path.write_text(page if path.suffix == ".html" else "\n\n".join(paragraphs), "utf-8")
