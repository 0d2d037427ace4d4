"""`explain` on what is not a log: entries of the event log, lists of packages, minidumps and reports."""

import contextlib
import io
import struct
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.base.errors import UserError
from engine.diagnostics.event_entries import crashes_in
from engine.diagnostics.explain import explain_log
from engine.diagnostics.reading import read_input
from tests.support import ROOT, dmlchat_json, events

AT_LOAD = r"Exception during initialization: X:\DmlExecutionProvider\src\A.cpp(7) Exception(1) tid(1a) 80070057"


def sample(name):
    return (ROOT / "tests/samples/logs" / f"{name}.txt").read_text("utf-8")


def minidump(modules, code=0xC0000005, address=0x20010):
    """Each module has 64 KB, from 0x10000 on."""
    names_at, listed, names = 56 + 168 + 4 + 108 * len(modules), b"", b""
    for place, (path, (a, b, c, d)) in enumerate(modules.items(), 1):
        listed += struct.pack(
            "<QIIIIIIII", place << 16, 2**16, 0, 0, names_at + len(names), 0xFEEF04BD, 0, a << 16 | b, c << 16 | d
        ).ljust(108, b"\0")
        names += struct.pack("<I", 2 * len(path)) + path.encode("utf-16-le")
    directory = struct.pack("<6I", 4, 4 + len(listed), 224, 6 if code else 0, 168, 56)
    exception = struct.pack("<IIIIQQ", 1, 0, code, 0, 0, address).ljust(168, b"\0")
    return (
        struct.pack("<4sIII", b"MDMP", 0xA793, 2, 32).ljust(32, b"\0")
        + directory
        + exception
        + struct.pack("<I", len(modules))
        + listed
        + names
    )


DUMPED = {
    r"C:\app\App.exe": (1, 0, 0, 0),
    r"C:\app\onnxruntime.dll": (1, 20, 0, 0),
    r"C:\app\onnxruntime-genai.dll": (0, 5, 2, 0),
}


def explained(data):
    reading = read_input(io.BytesIO(data), "file")
    return reading.completed(explain_log(reading.text))


@pytest.mark.parametrize(
    ("text", "first", "words"),
    [
        (sample("event-genai"), "access-violation", "0.5.1"),
        (sample("event-msvcp"), "old-vc-runtime", "14.29"),
        (sample("event-driver"), "driver-crash", "NVIDIA"),
        (sample("event-driver").replace("nvwgf2umx", "overlay64"), "crash-outside-runtime", "overlay64.dll"),
        (
            sample("event-driver").replace("Faulting module name", "Name des fehlerhaften Moduls"),
            "driver-crash",
            "NVIDIA",
        ),
        (events.crash("2026-01-01T00:00:00", "igc64.dll", "31.0.101.1"), "driver-crash", "Intel"),
        (sample("event-reset"), "device-lost", "line 1"),
        (events.SYSTEM[0], "device-lost", "line 1"),
        (sample("dotnet-packages"), "provider-not-in-build", "OnnxRuntimeGenAI.DirectML 0.5.1"),
        (
            '<PackageReference Include="Microsoft.ML.OnnxRuntimeGenAI.DirectML" Version="0.5.1" />',
            "access-violation",
            "0.5.1",
        ),
        (sample("pip-list-on-one-line"), "provider-not-in-build", "onnxruntime-genai 0.3.0"),
        ("onnxruntime-genai-directml   0.5.1", "access-violation", "0.5.1"),
        ("| Packages | `onnxruntime-genai-directml` | `0.5.1` | known bad |", "access-violation", "0.5.1"),
        ("onnxruntime==1.17.3\nnumpy==2.1.0", "numpy-abi", "1.17.3"),
    ],
)
def test_each_entry_and_list_gets_its_own_cause_and_a_next_step(text, first, words):
    explanation = explain_log(text)

    assert explanation.findings[0].id == first and words in explanation.findings[0].evidence
    assert "dmlchat capture" in explanation.next_steps[-1]


@pytest.mark.parametrize(
    "text",
    [
        "onnxruntime==1.17.3\nnumpy==1.26.4",
        "I tried onnxruntime 1.20.1 and then onnxruntime-directml 1.20.1, after removing the first.",
        "> Microsoft.ML.OnnxRuntime.DirectML 1.20.1 1.20.1\n> Microsoft.ML.OnnxRuntime.Managed 1.20.1",
    ],
)
def test_sound_lists_get_no_finding(text):
    assert explain_log(text).findings == []


def test_the_advice_is_for_the_language_of_the_log():
    python = explain_log(
        f"Traceback (most recent call last):\n  InferenceSession('m.onnx')\n[ONNXRuntimeError] : {AT_LOAD}"
    )
    dotnet = explain_log(f"Microsoft.ML.OnnxRuntime.OnnxRuntimeException: [ErrorCode:RuntimeException] {AT_LOAD}")

    assert ".NET" not in str(python) and "x64" not in python.findings[0].fix and "x64" in dotnet.findings[0].fix
    assert "dmlchat probe" in python.next_steps[0] and (python.suggests_probe, python.clues.model) == (True, "m.onnx")


def test_a_minidump_gives_its_exception_module_and_versions_and_never_an_all_clear():
    found = explained(minidump(DUMPED))
    bad_release = explained(minidump(DUMPED | {r"C:\app\onnxruntime-genai.dll": (0, 5, 1, 0)}))

    assert found.facts()["Faulting module"] == "onnxruntime.dll 1.20.0.0" and "0xC0000005" in found.codes[0].name
    assert found.facts()["onnxruntime-genai.dll"].startswith("0.5.2.0") and "0.5.1" not in found.findings[0].affects
    assert "0.5.1" in bad_release.findings[0].affects
    assert explained(minidump(DUMPED, code=0xC0001234)).findings[0].id == "runtime-crash"
    assert explained(minidump(DUMPED, code=0)).findings[0].id == "dump-without-exception"


@given(
    st.lists(st.tuples(st.integers(4, len(minidump(DUMPED)) - 1), st.integers(0, 255)), max_size=6), st.integers(4, 900)
)
def test_a_damaged_minidump_has_a_finding_or_is_refused(changes, length):
    data = bytearray(minidump(DUMPED))
    for place, value in changes:
        data[place] = value

    with contextlib.suppress(UserError):
        assert explained(bytes(data[:length])).findings


def test_a_report_and_its_summary_give_its_diagnosis(tiny, tmp_path):
    dmlchat_json("ask", "Hi", "--model", tiny, "--top-k", 10**6, "--max-tokens", 1, "--save-case", tmp_path / "c.json")
    path = dmlchat_json("report", "--case", tmp_path / "c.json", "--out", tmp_path / "r.zip")["path"]

    for data in (tmp_path / "r.zip").read_bytes(), zipfile.ZipFile(path).read("summary.md"):
        assert dmlchat_json("explain", "-", stdin=data, status=1)["findings"][0]["id"] == "top-k-above-vocabulary"


def test_the_event_log_lists_only_the_runtimes_crashes_and_gpu_resets_newest_first():
    found = crashes_in([*events.APPLICATION, "<cut", *events.SYSTEM])

    assert [(each.kind, each.what, each.findings[0].id) for each in found] == [
        ("crash", "Grüße.exe, in onnxruntime-genai.dll", "access-violation"),
        ("gpu-reset", "amdkmdag", "device-lost"),
        ("crash", "App.exe", "device-lost"),
    ]
