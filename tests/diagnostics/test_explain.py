import io
import json
import re
import textwrap
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import known_issues
from engine.base import log_search
from engine.base.errors import UserError
from engine.base.log_search import compile_linear
from engine.diagnostics import compatibility
from engine.diagnostics.explain import explain_log
from engine.diagnostics.explain_process import explain_in_process
from engine.diagnostics.reading import read_input, read_log
from tests.support import ROOT, SHARED, dmlchat, dmlchat_json, needs_shared

TRAIL = r"X:\src\DmlExecutionProvider\src\Impl.cpp(7)\onnxruntime.dll!00007FFA00001234: Exception(1) tid(1a) "
FUSED = f"Non-zero status code returned while running DmlFusedNode_3_9 node. Name:'x' Status Message: {TRAIL}80070057 "


def ids(text):
    return [finding.id for finding in explain_log(text).findings]


@needs_shared
@pytest.mark.parametrize("name", ["cases.jsonl", "more-cases.jsonl"])
def test_the_public_failures_get_their_cause_first_and_the_harmless_ones_nothing(name):
    cases = [json.loads(line) for line in (SHARED / "failures" / name).read_bytes().splitlines()]

    wrong = [c["id"] for c in cases if (ids(c["text"]) or ["none"])[0] not in (c["label"], *c["also"])]

    assert cases and wrong == []


@needs_shared
def test_every_listed_cause_is_known():
    tables = "".join((SHARED / "failures" / name).read_text("utf-8") for name in ("README.md", "more-causes.md"))
    listed = set(re.findall(r"^\|`([\w-]+)`", tables, re.MULTILINE))

    assert listed - {issue.id for issue in known_issues.issues()} == {"none"}


@pytest.mark.parametrize(
    ("name", "found"),
    [
        ("false-alarm", []),
        ("false-clash", []),
        ("wrong-fix-cuda", ["dll-load-failed"]),
        ("wrong-operator-schema", ["custom-ops-missing"]),
        ("absent-no-adapter", ["no-adapter"]),
        ("absent-2026", ["kernel-not-implemented"]),
    ],
)
def test_logs_that_resemble_another_cause(name, found):
    assert ids((ROOT / "tests/samples/logs" / f"{name}.log").read_text("utf-8")) == found


def test_the_fix_for_a_missing_cuda_library_names_it():
    (finding,) = explain_log((ROOT / "tests/samples/logs/wrong-fix-cuda.log").read_text("utf-8")).findings

    assert re.search(r"CUDA.* cu\w+\.dll", finding.fix) and "Visual" not in finding.fix


def test_an_unknown_failure_is_read_without_a_finding():
    log = "starting\n[ONNXRuntimeError] : 6 : RUNTIME_EXCEPTION : " + FUSED.replace("80070057", "8000FFFF")
    log = log.replace("DmlFusedNode_3_9", "Resize")

    found = dmlchat_json("explain", "-", stdin=log.encode())

    clues = {"line": 2, "provider": "DirectML", "operator": "Resize", "node": "x", "stage": "run"}
    assert found["findings"] == [] and found["clues"].items() >= clues.items()
    assert found["codes"][0]["name"].startswith("0x8000FFFF") and "on the CPU" in found["next_steps"][0]
    assert "Execution provider: DirectML" in dmlchat("explain", "-", stdin=log.encode()).stdout


def rule_patterns():
    sources = {each for issue in known_issues.issues() for rule in issue.rules for each in rule.all + rule.unless}
    return [known_issues.pattern_of(source) for source in sorted(sources)]


def words_of(pattern):
    return re.findall(r"[\w.:!(]{3,}", "|".join(pattern.pieces).replace("\\", ""))


@given(st.data())
def test_no_rule_reads_a_log_more_than_a_few_times(data):
    """RE2 reads each byte once in a search, so the work is linear if all the searches together are."""
    pattern = data.draw(st.sampled_from(rule_patterns()))
    unit = "".join(data.draw(st.lists(st.sampled_from([*words_of(pattern), "x" * 900]), min_size=1, max_size=4)))
    log, read = (unit * (50_000 // len(unit))).encode(), []

    class Counting:
        def __init__(self, source):
            self._compiled = compile_linear(source)
            assert type(self._compiled).__module__ == "re2"

        def search(self, text, position):
            found = self._compiled.search(text, position)
            read.append((found.end() if found else len(text)) - position)
            return found

    with mock.patch.object(log_search, "compile_linear", Counting):
        pattern.search(log)

    assert 0 < sum(read) <= 4 * len(log)


@given(st.sampled_from([FUSED, "It failed: 0x887A0005"]), st.integers(2**16 - 300, 2**16 + 10))
def test_a_message_is_found_wherever_it_stands_in_a_long_log(message, offset):
    (finding,) = explain_log("-" * offset + "\n" + message + "\nmore" * 99).findings

    assert finding.id == ids(message)[0] and "line 2." in finding.evidence


async def test_a_log_is_explained_in_another_process_with_the_same_result():
    log = "DmlFusedNode" * 1333 + "\n" + FUSED

    assert await explain_in_process(log) == explain_log(log)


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
        ("RuntimeError: Model output was not found: logits", "model-io-mismatch"),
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
        r"onecore\com\combase\x.cpp(1)\combase.dll!00007FFA00001234: (caller: 00007FFA00001235) ReturnHr(1) tid(1a) "
        "80070057 The parameter is incorrect.\n'app.exe': Loaded 'C:\\app\\DirectML.dll'",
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
    ("data", "words"),
    [
        (b"x" * 17 * 2**20, "limit of 16 MB"),
        (b"PK\x03\x04", "zip"),
        (bytes(range(256)) * 9, "not understood"),
        (b"MDMP" + b"\xff" * 99, "minidump, but it is damaged"),
        (b"ElfFile\0", "Event Viewer"),
    ],
    ids=["big", "zip", "binary", "dump", "event-log"],
)
def test_what_is_no_log_is_refused(data, words):
    with pytest.raises(UserError, match=words):
        read_input(io.BytesIO(data), "log")


def test_the_command_reads_a_file_or_standard_input(tmp_path):
    (tmp_path / "log.txt").write_text(FUSED, encoding="utf-16")

    found = dmlchat_json("explain", tmp_path / "log.txt", status=1)

    assert found["findings"][0].keys() >= {"id", "title", "cause", "fix"}
    assert "E_INVALIDARG" in dmlchat("explain", "-", stdin=FUSED.encode()).stdout
    assert dmlchat_json("explain", "-", stdin=b"all is well")["findings"] == []
