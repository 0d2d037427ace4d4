import io
import json
import re
import textwrap

import pytest

from engine import known_issues
from engine.base.errors import UserError
from engine.diagnostics import compatibility
from engine.diagnostics.explain import explain_log, read_log
from tests.support import SHARED, dmlchat, dmlchat_json, needs_shared

TRAIL = r"X:\src\DmlExecutionProvider\src\Impl.cpp(7)\onnxruntime.dll!00007FFA00001234: Exception(1) tid(1a) "
FUSED = f"Non-zero status code returned while running DmlFusedNode_3_9 node. Name:'x' Status Message: {TRAIL}80070057 "


def ids(text):
    return [finding.id for finding in explain_log(text).findings]


@needs_shared
def test_the_public_failures_get_their_cause_first_and_the_harmless_ones_nothing():
    cases = [json.loads(line) for line in (SHARED / "failures" / "cases.jsonl").read_bytes().splitlines()]

    wrong = [c["id"] for c in cases if (ids(c["text"]) or ["none"])[0] not in (c["label"], *c["also"])]

    assert wrong == []


@needs_shared
def test_every_listed_cause_is_known():
    listed = set(re.findall(r"^\|`([\w-]+)`", (SHARED / "failures" / "README.md").read_text("utf-8"), re.MULTILINE))

    assert listed - {issue.id for issue in known_issues.issues()} == {"none"}


def test_the_compatibility_data_names_only_known_issues():
    named = {entry.finding for subject in compatibility.subjects().values() for entry in subject.bad}

    assert named - {issue.id for issue in known_issues.issues()} == {None}


@pytest.mark.parametrize(
    ("text", "first"),
    [
        (FUSED + "Paramètre incorrect.", "invalid-arg-fused-node"),
        (FUSED.replace("DmlFusedNode_3_9", "Resize") + "参数错误。", "invalid-arg-named-node"),
        (f"Exception during initialization: {TRAIL}80070057 Falscher Parameter.", "invalid-arg-at-load"),
        (FUSED.replace("80070057", "887A0005"), "device-lost"),
        (FUSED.replace("80070057", "8007000E"), "out-of-memory"),
        (FUSED + "\nAn invalid dimension count of 6 was specified", "tensor-rank-unsupported"),
        ("the process ended with 3221225477", "access-violation"),
        ("HResult -2005270523", "device-lost"),
        ("RuntimeError: Continuous decoding is not supported on the selected device type", "continuous-decoding"),
        ("onnxruntime-directml  1.20.1\nort-nightly-directml  1.18.0.dev20240427", "provider-not-in-build"),
        ("Package  Version\ronnxruntime  1.20.1\ronnxruntime-gpu  1.20.1", "provider-not-in-build"),
        ("onnxruntime_genai==0.5.2\nonnxruntime-genai-directml==0.5.2", "provider-not-in-build"),
        ("onnxruntime   1.20.1\nonnxruntime-genai-directml   0.5.2", "provider-not-in-build"),
    ],
)
def test_causes_are_found_by_codes_and_structure(text, first):
    assert ids(text)[0] == first


@pytest.mark.parametrize(
    "text",
    [
        "",
        "Windows Update failed with 0x80070057",
        "ImportError: DLL load failed while importing cv2",
        "No matching distribution found for torch",
        "[I:onnxruntime:] Replaying the captured DmlExecutionProvider CUDA Graph with graph annotation id: 8",
        r"onnxruntime.dll!00007FF887A00050: (caller: 00007FFC00000050) loaded",
        "onnxruntime-directml 1.24.4\nonnxruntime-genai-directml 0.13.1\nonnxruntime-extensions 0.14.0",
    ],
)
def test_what_is_harmless_or_foreign_is_left_alone(text):
    assert ids(text) == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_a_log_as_powershell_saves_it_gives_the_same_findings(encoding):
    wrapped = "\r\n".join(textwrap.wrap(FUSED + "Paramètre", 37))
    saved = f"\x1b[1;31m{wrapped}\x1b[m\r\n".encode(encoding)

    assert ids(read_log(io.BytesIO(saved), "log")) == ids(FUSED)


def test_a_pip_list_sharpens_the_cause_of_a_crash():
    (finding,) = explain_log("onnxruntime-genai-directml 0.5.1\nSystem.AccessViolationException").findings

    assert "0.5.1 is installed" in finding.evidence and "line 2" in finding.evidence


def test_an_unknown_code_is_decoded_without_inventing_a_cause():
    explanation = explain_log("failed with 0x80070123, then SIGFPE")

    assert explanation.findings == []
    assert [code.name for code in explanation.codes] == ["0x80070123", "SIGFPE"]


@pytest.mark.parametrize(
    ("data", "words"), [(b"x" * 17 * 2**20, "limit of 16 MB"), (b"PK\x03\x04", "zip")], ids=["big", "zip"]
)
def test_what_is_no_log_is_refused(data, words):
    with pytest.raises(UserError, match=words):
        read_log(io.BytesIO(data), "log")


def test_the_command_reads_a_file_or_standard_input(tmp_path):
    (tmp_path / "log.txt").write_text(FUSED, encoding="utf-16")

    found = dmlchat_json("explain", tmp_path / "log.txt", status=1)

    assert found["findings"][0].keys() >= {"id", "title", "cause", "fix"}
    assert "E_INVALIDARG" in dmlchat("explain", "-", stdin=FUSED.encode()).stdout
    assert dmlchat_json("explain", "-", stdin=b"all is well")["findings"] == []
