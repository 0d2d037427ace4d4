"""A report is a stranger's file."""

import json
import shutil
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.base.errors import UserError
from engine.diagnostics import report_reading
from engine.lab.locate import Choices, ModelNotHereError, locate_case
from engine.lab.received import open_subject
from tests.support import ROOT
from tests.support.models import edit_json

SAMPLE = (ROOT / "tests" / "formats" / "2" / "report.json").read_text(encoding="utf-8")


def report_with(folder, change=lambda _: None, member="report.json", others=()):
    change(document := json.loads(SAMPLE))
    with zipfile.ZipFile(path := folder / "report.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(member, json.dumps(document))
        for name in others:
            archive.writestr(name, "planted")
    return path


async def located(service, path, **choices):
    with service.lab_job(lambda _: None) as job:
        return await locate_case(job, open_subject(path), Choices(**choices))


def test_nothing_is_unpacked_and_a_report_zipped_again_opens(tmp_path):
    (inbox := tmp_path / "inbox").mkdir()
    path = report_with(inbox, member="report (1)/report.json", others=["../planted.py", "sitecustomize.py"])

    subject = open_subject(path)

    assert subject.expected.exit.name.startswith("SIG") and subject.case.options.top_k == 1_000_000
    assert [file for file in tmp_path.rglob("*") if file.is_file()] == [path]


@pytest.mark.parametrize(
    "runtime",
    ["evil==1.0", "0.13.1 --index-url x", "0.13.1\nevil", "../../x", "0.13.1+ort@x", "file:///x.whl", "0.\u0665.0"],
)
def test_it_can_name_no_other_package(tmp_path, runtime):
    with pytest.raises(UserError, match="is not a release"):
        open_subject(report_with(tmp_path, lambda report: report["case"].update(runtime=runtime)))


def test_its_links_are_dropped(tmp_path):
    path = report_with(tmp_path, lambda report: report["findings"][0].update(link="file:///C:/evil.exe"))

    assert open_subject(path).report.findings[0].link == ""


def test_oversized_and_malformed_ones_are_refused_by_name(tmp_path, monkeypatch):
    good = report_with(tmp_path).read_bytes()

    def zipped(content, name="report.json", method=zipfile.ZIP_DEFLATED):
        with zipfile.ZipFile(tmp_path / "made.zip", "w", method) as archive:
            archive.writestr(name, content)
        return (tmp_path / "made.zip").read_bytes()

    for content, words in {
        zipped(b" " * 20_000_000): "larger than the limit of 16 MB",
        zipped(SAMPLE, method=zipfile.ZIP_BZIP2): "unusual compression",
        zipped("[" * 100_000): "not valid JSON",
        zipped('{"version": 99}'): "newer DML Chat",
        zipped('{"created": "\\ud800"}'): "not valid JSON",
        zipped('{"case": 3}'): "unexpected content",
        zipped("hello", "notes.txt"): "not a DML Chat report",
        good[: len(good) // 2]: "damaged, incomplete",
        b"<html>Sign in to download</html>": "damaged, incomplete",
    }.items():
        (path := tmp_path / "bad.zip").write_bytes(content)
        with pytest.raises(UserError, match=words) as refusal:
            open_subject(path)
        assert "bad.zip" in str(refusal.value)
    monkeypatch.setattr(report_reading, "REPORT_LIMIT_BYTES", len(good) - 1)
    with pytest.raises(UserError, match="limit"):
        open_subject(tmp_path / "report.zip")


@given(st.lists(st.tuples(st.integers(0, 10**6), st.integers(0, 255)), min_size=1, max_size=4))
def test_a_damaged_zip_opens_or_is_refused(tmp_path, damage):
    content = bytearray(report_with(tmp_path).read_bytes())
    for place, byte in damage:
        content[place % 300 - 150] = byte  # the headers at both ends
    (path := tmp_path / "damaged.zip").write_bytes(content)

    try:
        assert open_subject(path).case.options.top_k == 1_000_000
    except UserError as error:
        assert "damaged.zip" in str(error)


async def test_a_path_in_it_is_never_followed(service, tiny, tmp_path):
    def elsewhere(report):
        report["case"]["model"] = {"name": str(tiny), "source": "../../etc"}

    with pytest.raises(ModelNotHereError) as refusal:
        await located(service, report_with(tmp_path, elsewhere))
    assert refusal.value.source is None
    path = report_with(tmp_path, lambda report: report["case"].update(adapter=str(tiny)))
    with pytest.raises(UserError, match="adapter 'tiny', which is not here"):
        await located(service, path, model=str(tiny))


@pytest.mark.parametrize("change", [{"session_options": {"custom_ops_library": "evil.dll"}}, {"filename": "../x.onnx"}])
async def test_a_model_may_not_load_a_library_whoever_chose_it(service, tiny, tmp_path, change):
    folder = shutil.copytree(tiny, tmp_path / "planted")
    edit_json(folder / "genai_config.json", lambda config: config["model"]["decoder"].update(change))
    (path := tmp_path / "case.json").write_text(json.dumps({"model": {"name": str(folder)}, "prompt_tokens": 3}))

    for choices in {}, {"model": str(folder)}:
        with pytest.raises(UserError, match=r"its own code|outside its folder"):
            await located(service, path, **choices)
