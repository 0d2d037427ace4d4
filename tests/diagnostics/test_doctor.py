import base64
import contextlib
import hashlib

import pytest

from engine.diagnostics import compatibility, packages, self_test, versions
from engine.diagnostics.machine_query import MachineFacts
from engine.prompt.prompter import Prompter
from tests.support import dmlchat_json
from tests.support.environment import bare_python, run_in
from tests.support.models import smallest_margin


def test_a_sound_installation_passes():
    checkup = dmlchat_json("doctor")

    assert checkup["findings"] == [] and all(test["passed"] for test in checkup["self_tests"])
    own = [row for row in checkup["versions"] if row["name"].startswith(("libonnxruntime", "onnxruntime.dll"))]
    assert own and {row["verdict"] for row in own} == {"fine"}


def test_the_self_tests_tokens_are_far_from_a_tie():
    with contextlib.closing(self_test.SelfTestLibrary()) as library:
        folder = library.find(self_test.NAME).path
        prompt = Prompter(folder).encode(self_test.self_test_case("cpu").messages)

        assert smallest_margin(folder, prompt, self_test.TOKENS) > 0.3


def test_doctor_and_report_work_when_the_runtime_cannot_be_imported(tmp_path):
    python, site = bare_python(tmp_path / "venv")
    (site / "onnxruntime_genai.py").write_text("raise ImportError('DLL load failed while importing onnxruntime_genai')")

    checkup, report = run_in(python, "doctor"), run_in(python, "report", "--out", tmp_path / "report.zip")

    assert checkup["findings"][0]["id"] == report["findings"][0]["id"] == "dll-load-failed"
    assert any(row["name"] == "Python" for row in checkup["versions"])


def install(site, name, version, content):
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
    info = site / f"{name.replace('-', '_')}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    (info / "RECORD").write_text(f"shared.dll,sha256={digest},1\n")
    (site / "shared.dll").write_bytes(content)


def test_overwritten_and_removed_libraries_are_noticed(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    install(tmp_path, "onnxruntime-gpu", "1.0", b"first")
    install(tmp_path, "onnxruntime-openvino", "1.0", b"second")
    first, second = (packages.installed()[f"onnxruntime-{name}"] for name in ("gpu", "openvino"))

    assert (packages.altered_files(first), packages.altered_files(second)) == (["shared.dll"], [])
    (tmp_path / "shared.dll").unlink()
    assert packages.altered_files(second) == ["shared.dll"]
    assert "onnxruntime-gpu 1.0" in versions.findings_of(versions.installation_rows())[0].evidence


@pytest.mark.parametrize(
    ("path", "version", "finding"),
    [
        (r"C:\Windows\System32\onnxruntime.dll", "1.17.0.0", "stale-runtime-dll"),
        (r"C:\Windows\SYSTEM32\DirectML.dll", "1.15.5.0", "stale-runtime-dll"),
        (r"C:\conda\MSVCP140.dll", "14.27.29016.0", "dll-load-failed"),
    ],
)
def test_a_stale_library_in_the_worker_is_caught(path, version, finding):
    rows = versions.worker_rows([], MachineFacts("runtime"), {path: version, r"C:\Windows\System32\dxgi.dll": "10.0"})

    assert [found.id for found in versions.findings_of(rows)] == [finding]


def test_versions_are_fine_known_bad_or_unknown():
    verdicts = [compatibility.judge("onnxruntime-genai-directml", v).verdict for v in ("0.13.1", "0.5.1", "0.9.0", "x")]

    assert verdicts == ["fine", "known bad", "unknown", "unknown"]
    assert "1.22.0" in compatibility.judge_pair("onnxruntime-genai-directml", "0.9.0", "1.20.1").reason
