import re
from pathlib import Path

import pytest

from engine.base.errors import UserError
from engine.prompt import attachments
from engine.prompt.attachments import Attachment, read_attachment, with_attachments
from engine.prompt.folders import files_to_attach
from tests.support import ROOT, dmlchat
from tests.support.chats import write_pdf

SAMPLES = ROOT / "tests/samples/attachments"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_reads_the_same_however_windows_saved_it(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes("  é 灯\r\n🎉\r\n".encode(encoding))

    assert read_attachment(path := tmp_path / "a.txt") == Attachment("a.txt", "  é 灯\n🎉", path=str(path))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("code-page.csv", "Artikel;Größe"),
        ("utf16-no-bom.txt", "The gate code is 4711."),
        ("pdf-aes.pdf", "The pump needs oil every spring."),
        ("pdf-cjk.pdf", "あしたはあめです"),
        ("pdf-form.pdf", r"Delivery town:\s+Exampleton"),
    ],
)
def test_files_are_read_as_their_programs_save_them(name, text):
    attachment = read_attachment(SAMPLES / name)

    assert re.search(text, attachment.text)
    assert bool(attachment.encoding) == (name == "code-page.csv")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("品名,数量,備考\nりんご,3,あしたの朝までに届けてください\nみかん,5,冷蔵庫に入れてあります", "cp932"),
        ("名称,数量,备注\n苹果,3,请在明天早上之前送到办公室\n橘子,5,已经放在冰箱里面了", "gbk"),
        ("Товар;Количество\nЯблоки;3\nДоставить завтра утром в контору", "cp1251"),  # noqa: RUF001
        ("x" * 300_000 + " Größe 灯", "utf-8"),
        ("ok 👍", "utf-8"),
        ("é", "utf-8"),
        ("\x1b[31mred\x1b[0m", "utf-8"),
        ("x = a+AGE-b; +ZeVnLIqe-", "utf-8"),
    ],
    ids=range(8),
)
def test_a_code_page_is_read_and_named_and_unicode_is_not_mistaken_for_one(tmp_path, text, encoding):
    (tmp_path / "a.csv").write_bytes(text.encode(encoding))

    attachment = read_attachment(tmp_path / "a.csv")

    assert attachment.text == text
    assert (attachment.encoding is None) == (encoding == "utf-8")


def test_ask_says_which_code_page_it_took(tiny):
    options = "--model", tiny, "--device", "cpu", "--max-tokens", 1
    done = dmlchat("ask", "Sum", "--file", SAMPLES / "code-page.csv", *options)

    assert done.returncode == 0 and "code-page.csv was read as " in done.stderr


def test_a_pdf_gives_its_pages_even_if_it_only_forbids_changes(tmp_path):
    assert read_attachment(write_pdf(tmp_path / "a.pdf", "One", "", "Two", password="")).text == "One\n\nTwo"


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: write_pdf(path, ""), "no text.*scan or a drawing"),
        (lambda path: write_pdf(path, "x", password="secret"), "encrypted"),
        (lambda path: write_pdf(path, *"abcd"), "4 pages; the limit is 3"),
        (lambda path: path.write_bytes(b"%PDF-1.7 and no more"), "damaged"),
        (lambda path: path.write_bytes((ROOT / "docs/images/report.png").read_bytes()[:99]), "damaged"),
        (lambda path: path.write_bytes(b"\x01\0\0\0" * 3 + b"\0"), "neither text nor a PDF"),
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


def test_a_folder_is_attached_without_the_data_folder_in_it(tmp_path, monkeypatch):
    (data := tmp_path / "portable" / "data").mkdir(parents=True)
    (data / "hub-token.json").write_text("{}")
    (data.parent / "notes.txt").write_text("Hello")
    monkeypatch.setenv("DMLCHAT_HOME", str(data))
    monkeypatch.chdir(data.parent)

    assert files_to_attach(Path()) == [Path("notes.txt")]
