import pytest

from engine.base.errors import UserError
from engine.prompt import attachments
from engine.prompt.attachments import Attachment, read_attachment, with_attachments
from tests.support import ROOT
from tests.support.chats import write_pdf


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_reads_the_same_however_windows_saved_it(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes("  é 灯\r\n🎉\r\n".encode(encoding))

    assert read_attachment(tmp_path / "a.txt") == Attachment("a.txt", "  é 灯\n🎉")


def test_a_pdf_gives_its_pages_even_if_it_only_forbids_changes(tmp_path):
    assert read_attachment(write_pdf(tmp_path / "a.pdf", "One", "", "Two", password="")).text == "One\n\nTwo"


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: write_pdf(path, ""), "no text.*scan"),
        (lambda path: write_pdf(path, "x", password="secret"), "encrypted"),
        (lambda path: write_pdf(path, *"abcd"), "4 pages; the limit is 3"),
        (lambda path: path.write_bytes(b"%PDF-1.7 and no more"), "damaged"),
        (lambda path: path.write_bytes((ROOT / "docs/images/report.png").read_bytes()), "Images and Office files"),
        (lambda path: path.write_bytes(b"\x01\0\0\0" * 3 + b"\0"), "Images and Office files"),
        (lambda path: path.write_bytes("caf\xe9 au lait".encode("cp1252")), "as UTF-8 text"),
        (lambda path: path.write_text(" \n"), "empty"),
        (lambda path: path.write_text("x" * 1_000_001), "over 1,000,000 characters"),
        (lambda path: path.mkdir(), "is a folder"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, monkeypatch, write, message):
    monkeypatch.setattr(attachments, "MOST_PAGES", 3)
    write(tmp_path / "file")

    with pytest.raises(UserError, match=message):
        read_attachment(tmp_path / "file")


def test_a_file_cannot_close_its_own_block():
    assert with_attachments("", [Attachment("a.md", "```\nx")]) == "File: a.md\n````\n```\nx\n````"
