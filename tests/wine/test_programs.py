"""`capture`, `doctor` and `explain` on programs that know nothing of us, with the real DirectML."""

import asyncio
import importlib.util
import json
import shutil
import subprocess
import sys
import textwrap
import zipfile
from pathlib import Path

import pytest

from engine.diagnostics import debug_layer
from engine.diagnostics.program_run import outcome_of
from engine.models.convert import convert
from engine.models.tiny import write_tiny_checkpoint
from engine.programs.watcher import Watcher
from engine.providers.device_list import DeviceList
from engine.runtimes.install import Uv, install_beside
from tests.support import ROOT, command, dmlchat_json, events, is_gone, until
from tests.support.environment import bare_python
from tests.support.window import text_of
from tests.wine.machine import EXTRAS, INTEGRATED

MATMUL = ROOT / "tests/samples/lab/matmul-5d.onnx"
SITE = Path(importlib.util.find_spec("onnxruntime").origin).parents[1]
ON_ORT = f"""
    import numpy as np, onnxruntime as ort
    session = ort.InferenceSession({str(MATMUL)!r}, providers=["DmlExecutionProvider"])
    session.run(None, {{"input": np.ones((1, 3, 8, 8), np.float32)}})
"""
ON_GENAI = """
    import numpy as np, onnxruntime_genai as og
    model = og.Model("model")
    params = og.GeneratorParams(model)
    params.set_search_options(max_length=4096)
    if not hasattr(og.Generator, "append_tokens"):
        params.input_ids = np.array([5, 6, 7], np.int32)
    generator = og.Generator(model, params)
    generator.append_tokens([5, 6, 7]) if hasattr(generator, "append_tokens") else generator.compute_logits()
    generator.generate_next_token()
"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def genai_model(tmp_path):
    write_tiny_checkpoint(tmp_path / "source", extra_tokens=["zz"], max_position_embeddings=4096)
    convert(tmp_path / "source", tmp_path / "model", "dml", "fp32")


@pytest.fixture
def app(tmp_path):
    """A C program, with its own copies of the runtime's DLLs."""
    (folder := tmp_path / "app").mkdir()
    for name in "onnxruntime.dll", "DirectML.dll":
        shutil.copy(SITE / "onnxruntime" / "capi" / name, folder)
    return Path(shutil.copy(EXTRAS / "ort_app.exe", folder))


def script(text):
    Path("app.py").write_text(textwrap.dedent(text), encoding="utf-8")
    return "app.py"


def capture(*program, status=1, options=()):
    done = subprocess.run(command("capture", "--json", *options, "--", *program), input=b"", capture_output=True)
    assert done.returncode == status and done.stdout, (done.stdout + done.stderr).decode(errors="replace")[-3000:]
    found = json.loads(done.stdout)
    with zipfile.ZipFile(found["path"]) as archive:
        return found, {name: archive.read(name).decode(errors="replace") for name in found["files"]}


def states(found):
    return {layer["source"]: layer["state"] for layer in found["layers"]}


def run_repro(files, *arguments, python=sys.executable):
    Path("repro.py").write_text(files["repro.py"], encoding="utf-8")
    return subprocess.run([python, "repro.py", *arguments], input=b"", capture_output=True)


def test_a_script_with_a_five_dimensional_matmul(laptop, monkeypatch):
    monkeypatch.setenv("RIG_D3D12_LAYER", "installed")
    monkeypatch.setenv("RIG_D3D12_MESSAGE", "A message of the layer")

    found, files = capture(sys.executable, script(ON_ORT))

    assert (found["findings"][0]["id"], found["model"]) == ("tensor-rank-unsupported", str(MATMUL))
    assert found["device"]["verified"] and found["device"]["name"] in files["issue.md"]
    assert (states(found)["dml-layer"], states(found)["d3d12-layer"]) == ("not available", "on, with messages")
    for answer in (
        "onnxruntime-directml==1.24.4",
        INTEGRATED.name,
        "DirectML.dll 1.15.4",
        "TensorValidator.h",
        "A message of the layer",
    ):
        assert answer in files["issue.md"]
    assert b"80070057" in run_repro(files, MATMUL).stderr.replace(b"\0", b"")


@pytest.mark.timeout(400)
def test_a_script_that_crashes_on_the_bad_release(genai_model, tmp_path):
    python, site = bare_python(tmp_path / "venv")
    (site / "borrowed.pth").unlink()
    install_beside(Uv(tmp_path / "uv", lambda _: None, ""), "onnxruntime-genai-directml", "0.5.1", str(python), site)

    found, files = capture(python, script(ON_GENAI), options=["--minidump"])
    with zipfile.ZipFile(found["path"]) as archive:
        dump = dmlchat_json("explain", archive.extract("crash.dmp"), status=1)
    Path("summary.md").write_text(files["summary.md"], encoding="utf-8")

    crash = found["crash"]
    assert (found["status"], found["findings"][0]["affects"]) == ("crash", "onnxruntime-genai-directml 0.5.1")
    assert any("onnxruntime" in frame for frame in crash["native_stack"]) and len(crash["native_stack"]) > 3
    assert (
        "app.py" in "".join(crash["python_stack"])
        and states(found)["dml-layer"] == "cannot be switched on in this release"
    )
    for answer in "onnxruntime-genai-directml==0.5.1", crash["native_stack"][0], '"vocab_size"', "**To Reproduce**":
        assert answer in files["issue.md"]
    assert dump["faulting_module"]["name"].lower() == crash["module"].lower() and dump["codes"][0]["name"].startswith(
        crash["code"]
    )
    assert "0.5.1" in dmlchat_json("explain", "summary.md", status=1)["findings"][0]["affects"]
    assert run_repro(files, "model", python=python).returncode >> 30 == 3


def test_a_script_among_mixed_wheels(genai_model, tmp_path):
    python, site = bare_python(tmp_path / "venv")
    for folder in SITE.glob("onnxruntime_genai*"):
        shutil.copytree(folder, site / folder.name)
    with zipfile.ZipFile(next(EXTRAS.glob("onnxruntime_genai-*.whl"))) as wheel:
        wheel.extractall(site)

    found, files = capture(python, script(ON_GENAI))
    checkup = dmlchat_json("doctor", "--python", python, status=1)

    for finding in found["findings"][0], checkup["findings"][0]:
        assert (
            finding["id"] == "provider-not-in-build"
            and "onnxruntime-genai 0.13.1, onnxruntime-genai-directml" in finding["evidence"]
        )
    assert any(str(site) in path for path in found["libraries"]) and "repro.py" in files
    assert [test["status"] for test in checkup["self_tests"]] == ["passed", "failed"]


def test_a_sound_genai_script_borrows_our_debug_layer_and_keeps_its_own_engine(genai_model, tmp_path, monkeypatch):
    monkeypatch.setenv("RIG_DML_MESSAGE", "[DIRECTML WARNING]: from the layer")
    shutil.copytree(
        SITE / "onnxruntime",
        tmp_path / "onnxruntime",
        ignore=shutil.ignore_patterns("tr*", "tools", "qu*", "*.Debug.dll"),
    )
    Path("engine.py").write_text("MINE = True")
    watcher = Watcher(
        [sys.executable, script(f"    import engine{ON_GENAI}    import engine as same; assert same is engine")]
    )
    watcher.spare_layer = EXTRAS / debug_layer.DLL_NAME

    outcome = outcome_of(asyncio.run(watcher.run()), DeviceList())

    assert (outcome.status, outcome.device.verified, outcome.layers[0].state) == ("ok", True, "on, with messages"), (
        outcome.log
    )
    assert any(str(tmp_path) in path and "DirectML.dll" in path for path in outcome.libraries)


def test_a_c_program_with_a_five_dimensional_matmul_behind_a_launcher(app):
    found, files = capture("cmd", "/c", app, MATMUL)

    assert (found["status"], found["exit"]["code"], found["findings"][0]["id"]) == (
        "error",
        2,
        "tensor-rank-unsupported",
    )
    assert found["libraries"][str(app.with_name("DirectML.dll"))].startswith("1.15.4")
    assert (
        "dxcpl" in found["layer_steps"]["Direct3D 12 debug layer"] and states(found)["dml-layer"] == "not switched on"
    )
    assert all(
        answer in files["issue.md"] for answer in ("TensorValidator.h", "onnxruntime.dll 1.24", "ort.InferenceSession")
    )


@pytest.mark.parametrize("mode", ["crash", "dotnet"])
def test_a_fatal_access_violation_gives_its_module_stack_and_minidump(app, mode):
    found, files = capture(app, MATMUL, mode, options=["--minidump"])

    crash = found["crash"]
    assert (found["status"], crash["code"], found["handled"]) == ("crash", "0xC0000005", [])
    assert "onnxruntime.dll+0x" in str(crash["native_stack"])
    assert crash["native_stack"][0] == f"{crash['module']}+{crash['offset']}" and "ort_app.exe" in str(
        crash["native_stack"]
    )
    assert found["findings"][0]["id"] == "access-violation" and files["crash.dmp"].startswith("MDMP")


def test_an_access_violation_that_the_program_handles_is_no_crash(app):
    found, files = capture(app, MATMUL, "survive", status=0, options=["--minidump"])

    assert (found["status"], found["findings"], found["crash"]) == ("ok", [], None) and "crash.dmp" not in files
    assert [each.split()[1] for each in found["handled"]] == ["STATUS_ACCESS_VIOLATION"]


def test_an_unhandled_dotnet_exception_is_still_printed_and_not_blamed_on_an_earlier_one(app):
    shutil.copy(EXTRAS / debug_layer.DLL_NAME, app.with_name("coreclr.dll"))  # only its name matters

    found, _ = capture(app, MATMUL, "throw")

    assert (found["crash"]["code"], [each["id"] for each in found["findings"]]) == ("0xE0434352", ["device-lost"])
    assert "Unhandled exception" in found["error"] and "ort_app.exe" in found["crash"]["native_stack"][1]


def test_a_console_stays_the_programs_own_and_no_child_or_odd_byte_is_lost():
    name = script("""
        import ctypes, subprocess, sys
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        ctypes.windll.kernel32.OutputDebugStringA(b"odd \\x81\\x8d bytes")
        print("console:", sys.stdout.isatty(), sys.stdin.isatty(), child.pid)
    """)
    inner = f"import subprocess; print('private'); subprocess.run({command('capture', '--', sys.executable, name)!r})"

    subprocess.run([sys._base_executable, "-c", inner], creationflags=subprocess.CREATE_NEW_CONSOLE, check=True)

    log = zipfile.ZipFile("dmlchat-report.zip").read("logs/original.log").decode()
    assert "odd" in log and "private" not in log and is_gone(int(log.partition("console: True True ")[2].split()[0]))


def test_an_apps_folder_is_judged_by_its_real_dlls(app):
    (app.parent / "App.deps.json").write_text('{"Microsoft.ML.OnnxRuntime.DirectML/1.24.4": {}}')
    sound = dmlchat_json("doctor", "--folder", app.parent)
    app.with_name("DirectML.dll").unlink()
    broken = dmlchat_json("doctor", "--folder", app.parent, status=1)

    assert next(row["value"] for row in sound["versions"] if row["name"] == "DirectML.dll").startswith("1.15.4")
    assert "built for x64" in broken["findings"][0]["evidence"]


async def test_the_window_lists_the_event_log_and_captures_a_program(open_window, app, tmp_path, monkeypatch):
    monkeypatch.setenv("RIG_EVENTS", str(tmp_path))
    assert "cannot be read" in dmlchat_json("crashes", status=1)["error"]
    for name, entries in ("Application", events.APPLICATION), ("System", events.SYSTEM):
        (tmp_path / f"{name}.xml").write_text("\n".join(entries), encoding="utf-8")
    window = await open_window()
    window.show_view(view := window.diagnostics)

    view.setCurrentWidget(view.crashes)
    await until(lambda: "Grüße.exe, in onnxruntime-genai.dll" in text_of(view.crashes))
    view.capture.command.setText(f'"{app}" "{MATMUL}"')
    view.capture.start.click()
    await until(lambda: view.capture.report, 120)

    assert "The GPU was reset" in text_of(view.crashes) and "more dimensions" in text_of(view.capture)
