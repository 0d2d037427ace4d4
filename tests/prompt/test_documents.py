"""Word, Excel and PowerPoint files and web pages, as attachments."""

import datetime
import zipfile

import pptx
import pytest
import xlsxwriter

from engine.base.errors import UserError
from engine.prompt.attachments import read_attachment
from engine.prompt.documents import isolation, office

_WORD = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"'


def paragraph(text, style=""):
    return f'<w:p><w:pPr><w:pStyle w:val="{style}"/></w:pPr><w:r><w:t>{text}</w:t></w:r></w:p>'


def write_zip(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def write_docx(path, body):
    return write_zip(path, {"word/document.xml": f"<w:document {_WORD}><w:body>{body}</w:body></w:document>"})


def test_a_word_file_keeps_its_headings_and_tables_whatever_its_name(tmp_path):
    rows = ("".join(f"<w:tc>{paragraph(cell)}</w:tc>" for cell in row) for row in (("Part", "Price"), ("Seal", "4 €")))
    table = "".join(f"<w:tr>{row}</w:tr>" for row in rows)
    deleted = "<w:p><w:del><w:r><w:delText>Gone</w:delText></w:r></w:del></w:p>"
    body = (
        paragraph("Pump", "Heading1")
        + paragraph("Oil my_pump 2*3 &lt;times&gt;.")
        + deleted
        + f"<w:tbl>{table}</w:tbl>"
    )

    text = read_attachment(write_docx(tmp_path / "manual.txt", body)).text

    assert text == "# Pump\n\nOil my_pump 2*3 <times>.\n\n| Part | Price |\n| --- | --- |\n| Seal | 4 € |"


def test_a_workbook_gives_each_sheets_values(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        sheet, as_date = book.add_worksheet("Größen"), book.add_format({"num_format": "dd.mm.yyyy"})
        sheet.write_row("B2", ["Bolt, long", 12, 0.1 + 0.2, "007"])
        sheet.write_datetime("B5", datetime.date(2026, 2, 1), as_date)
        sheet.write_formula("C5", "=C2*2", None, 24)
        book.add_worksheet("Empty")
        book.add_worksheet("Last").write("A1", 0)

    text = read_attachment(tmp_path / "a.xlsx").text

    assert text == '## Sheet: Größen\n"Bolt, long",12,0.3,007\n2026-02-01,24,,\n\n## Sheet: Last\n0'


def test_slides_give_their_titles_groups_tables_and_notes(tmp_path):
    slides = pptx.Presentation()
    slides.slides.add_slide(slides.slide_layouts[6])
    slide = slides.slides.add_slide(slides.slide_layouts[5])
    slide.shapes.title.text, slide.notes_slide.notes_text_frame.text = "Plan\vfor May", "Speak slowly"
    slide.shapes.add_group_shape().shapes.add_textbox(0, 0, 9, 9).text_frame.text = "Grouped"
    slide.shapes.add_table(1, 2, 0, 0, 9, 9).table.cell(0, 1).text = "Cell"
    slides.save(tmp_path / "a.pptx")

    assert read_attachment(tmp_path / "a.pptx").text == "## Slide 2\nPlan\nfor May\nGrouped\n,Cell\nNotes: Speak slowly"


def test_a_page_gives_what_a_reader_sees_and_a_fragment_stays_code(tmp_path):
    body = "<h2>Größe</h2><script>alert(1)</script><p hidden>No</p>"
    body += '<p>A <a href="/x">link</a> &amp; <img alt="a cat" src="c">'
    page = f'<!DOCTYPE html><meta charset="windows-1252"><title>Shop</title><style>p{{}}</style>{body}'
    (tmp_path / "page.HTM").write_bytes(page.encode("cp1252"))
    (tmp_path / "part.html").write_text(body, encoding="utf-8")

    assert read_attachment(tmp_path / "page.HTM").text == "Shop\n\n## Größe\n\nA link & [Image: a cat]"
    assert read_attachment(tmp_path / "part.html").text == body


def test_an_office_file_that_cannot_be_read_says_why(tmp_path, monkeypatch):
    monkeypatch.setattr(office, "EXPANDED_LIMIT_BYTES", 10_000)
    old, sound = b"\xd0\xcf\x11\xe0" + bytes(600), write_docx(tmp_path / "a", paragraph("Hi")).read_bytes()

    for data, why in (
        (old + "EncryptedPackage".encode("utf-16-le"), "needs a password"),
        (old + "WordDocument".encode("utf-16-le"), "old format"),
        (sound[:-30], "damaged or incomplete"),
        (write_docx(tmp_path / "b", "<w:p>").read_bytes(), "damaged or incomplete"),
        (write_docx(tmp_path / "c", " " * 10_000).read_bytes(), "expands to over"),
        (write_zip(tmp_path / "d", {"notes/a.txt": "Hi"}).read_bytes(), "is an archive"),
    ):
        with pytest.raises(UserError, match=why):
            office.office_text(data, "file", 1000)


@pytest.mark.parametrize(
    ("fault", "why"), [("import time; time.sleep(99)", "took over 1 s"), ("import os; os._exit(9)", "damaged")]
)
def test_a_reader_that_hangs_or_dies_costs_only_that_file(tmp_path, monkeypatch, fault, why):
    monkeypatch.setattr(isolation, "_START", fault)
    monkeypatch.setattr(isolation, "TIME_LIMIT_S", 1 if "sleep" in fault else 60)

    with pytest.raises(UserError, match=why):
        read_attachment(write_docx(tmp_path / "a.docx", paragraph("Hi")))
