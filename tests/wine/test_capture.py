"""Microsoft's debug layers do not exist under Wine. Their absence is real; their presence is faked."""

import asyncio
import hashlib
import importlib.util
import io
import json
import shutil
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from engine.base.errors import UserError
from engine.diagnostics import debug_layer, report_files
from engine.diagnostics.last_run import Run
from engine.diagnostics.report import risk_of_repeating
from engine.events import Logged
from engine.models.convert import convert
from tests.support import case, dmlchat_json, until
from tests.support.environment import bare_python, run_in
from tests.support.models import add_five_dimensional_matmul
from tests.wine.machine import DISCRETE, EXTRAS, cause_access_violation


def states(outcome):
    return {layer.source: layer.state for layer in outcome.layers}


def said(outcome, source):
    return "\n".join(line.text for line in outcome.log if line.source == source)


async def captured(service, model):
    service.host.options.capture = True
    return await service.ask(case(model, device="gpu:0", max_tokens=2, context=64))


async def report_with_fault(service, events, model, fault, **options):
    """Repeat an endless run, and call `fault` with its worker's id once it writes."""
    steps, run = [], Run(case=case(model, device="auto", max_tokens=None, context=2000))
    task = asyncio.ensure_future(service.report(run, lambda progress: steps.append(progress.label), **options))
    await until(lambda: "Writing the reply" in steps)
    fault(next(int(e.line.text.split()[1]) for e in events.of(Logged) if e.line.text.startswith("Worker ")))
    return await task


@pytest.fixture
def layer_place():
    yield (path := debug_layer.debug_layer_status().path)
    path.unlink(missing_ok=True)


def test_a_five_dimensional_matmul_gives_directmls_own_trail_and_the_right_finding(checkpoint, tmp_path):
    convert(checkpoint, tmp_path / "deep", "dml", "fp32")
    add_five_dimensional_matmul(tmp_path / "deep")
    asked = dmlchat_json("ask", "Hello", "--model", tmp_path / "deep", "--context", 64, "--force", status=1)

    archive = zipfile.ZipFile(dmlchat_json("report", "--out", tmp_path / "report.zip")["path"])

    report, summary = json.loads(archive.read("report.json")), archive.read("summary.md").decode()
    assert asked["findings"][0]["id"] == report["findings"][0]["id"] == "tensor-rank-unsupported"
    assert report["repeat"] == "reproduced" and "/extra/MatMul" in report["findings"][0]["evidence"]
    assert "TensorValidator.h" in summary and "`DirectML.dll` | `1.15.4" in summary and "feature level 1" in summary
    assert [layer["state"] for layer in report["rerun"]["layers"][:2]] == ["not available"] * 2
    assert "Tools.Graphics.DirectX" in summary and "dmlchat debug-layer install" in summary
    assert [finding["id"] for finding in report["findings"]] == ["tensor-rank-unsupported", "invalid-arg-fused-node"]
    (tmp_path / "rerun.log").write_bytes(archive.read("logs/rerun.log"))
    assert dmlchat_json("explain", tmp_path / "rerun.log", status=1)["findings"][0]["id"] == "tensor-rank-unsupported"


@pytest.mark.parametrize("force", [False, True])
async def test_a_model_built_for_the_cpu_is_named_as_such_before_and_after_it_fails(service, tiny, force):
    outcome = await service.ask(case(tiny, device="gpu:0", context=64), force=force)

    assert outcome.blocked != force and (force or outcome.log == [])
    assert "built for the CPU" in outcome.findings[0].title and "CPU provider" in outcome.findings[0].evidence


async def test_layers_that_are_on_and_silent_say_so(layer_place, service, model, monkeypatch):
    monkeypatch.setenv("RIG_D3D12_LAYER", "installed")
    await service.install_debug_layer(EXTRAS / debug_layer.DLL_NAME, None, lambda _: None)

    outcome = await captured(service, model)

    assert outcome.status == "ok" and outcome.nodes["DmlExecutionProvider"] > 0
    assert [states(outcome)[name] for name in ("dml-layer", "d3d12-layer", "dred")] == ["on, and silent"] * 3
    assert "Agility" not in said(outcome, "debugger") and states(outcome)["agility-sdk"].startswith("replaced")


async def test_both_layers_messages_reach_the_log(layer_place, service, model, monkeypatch):
    monkeypatch.setenv("RIG_D3D12_LAYER", "installed")
    monkeypatch.setenv("RIG_D3D12_MESSAGE", "A resource was released while in use")
    monkeypatch.setenv("RIG_DML_MESSAGE", "[DIRECTML ERROR]: a tensor is too large")
    await service.install_debug_layer(EXTRAS / debug_layer.DLL_NAME, None, lambda _: None)

    outcome = await captured(service, model)

    assert states(outcome)["dml-layer"] == states(outcome)["d3d12-layer"] == "on, with messages"
    assert said(outcome, "d3d12-layer") == "#921 A resource was released while in use"
    assert "too large" in said(outcome, "dml-layer")


@pytest.mark.parametrize("agility", [False, True])
async def test_a_removed_device_gives_its_reason_and_dred(laptop, service, events, model, monkeypatch, agility):
    if agility:
        monkeypatch.setenv("RIG_AGILITY", "installed")

    report = await report_with_fault(service, events, model, lambda _: laptop.remove_device())

    assert report.findings[0].id == "device-lost" and "DXGI_ERROR_DEVICE_HUNG" in report.rerun.error
    assert said(report.rerun, "dred").splitlines() == [
        "Command list 1 stopped after 2 of 3 operations, at a dispatch",
        "Page fault at GPU address 0xBAD0000",
    ]
    assert ("the Agility SDK made the device" in said(report.rerun, "debugger")) == agility
    assert "agility-sdk" not in states(report.rerun)
    assert risk_of_repeating(service.run_to_report())
    assert any(DISCRETE.name in row.value and "driver 32.0.15.6576" in row.value for row in report.versions)


async def test_a_native_crash_gives_its_module_offset_stack_and_if_asked_a_minidump(service, events, model):
    report = await report_with_fault(service, events, model, cause_access_violation, minidump=True)

    crash = report.rerun.crash
    assert (crash.code, crash.module.lower()) == ("0xC0000005", "ucrtbase.dll") and 0 < int(crash.offset, 16) < 2**21
    assert any("_decode" in line for line in crash.python_stack)
    dump = report_files.render_report(report, include_prompts=False)["crash.dmp"]
    count, directory = struct.unpack_from("<II", dump, 8)
    streams = {kind: at for kind, _, at in struct.iter_unpack("<III", dump[directory : directory + 12 * count])}
    assert dump[:4] == b"MDMP" and struct.unpack_from("<I", dump, streams[6] + 8) == (0xC0000005,)


def test_the_layer_is_downloaded_from_the_users_feed_and_checked(layer_place, hub, tmp_path, monkeypatch):
    with zipfile.ZipFile(package := io.BytesIO(), "w") as archive:
        archive.write(EXTRAS / debug_layer.DLL_NAME, f"bin/x64-win/{debug_layer.DLL_NAME}")
    package, base = package.getvalue(), f"{hub.url}/feed/nuget/resolve/main"
    index = {"resources": [{"@type": "PackageBaseAddress/3.0.0", "@id": f"{base}/"}]}
    name = "microsoft.ai.directml/1.15.4/microsoft.ai.directml.1.15.4.nupkg"
    hub.repositories["feed/nuget"] = {"index.json": json.dumps(index).encode(), name: package}
    monkeypatch.setenv("APPDATA", str(tmp_path))
    known = {"size": len(package), "sha256": "0" * 64}
    monkeypatch.setattr(debug_layer, "packages", lambda: {"1.15.4": known})

    assert debug_layer.configured_feed() == debug_layer.GALLERY
    (tmp_path / "NuGet").mkdir()
    source = f'<add key="local" value="{base}/index.json"/>'
    (tmp_path / "NuGet" / "NuGet.Config").write_text(
        f"<configuration><packageSources>{source}</packageSources></configuration>"
    )
    with pytest.raises(UserError, match="hash"):
        debug_layer.download_debug_layer(None, tmp_path / "downloads", lambda _: None)
    assert not layer_place.exists()

    known["sha256"] = hashlib.sha256(package).hexdigest()
    assert debug_layer.download_debug_layer(None, tmp_path / "downloads", lambda _: None).matches


def test_a_file_of_another_version_is_refused(layer_place):
    refusal = dmlchat_json("debug-layer", "install", layer_place.with_name("onnxruntime.dll"), status=1)

    assert "DirectML here is 1.15.4" in refusal["error"] and not layer_place.exists()


def test_doctor_passes_each_gpu_against_the_cpu(laptop):
    checkup = dmlchat_json("doctor")

    assert checkup["findings"] == []
    assert [(test["device"], test["passed"]) for test in checkup["self_tests"]] == [
        ("cpu", True), ("gpu:0", True), ("gpu:1", True),
    ]  # fmt: skip


def test_doctor_names_the_cpu_wheel_installed_over_the_directml_one(tmp_path):
    python, site = bare_python(tmp_path / "venv")
    ours = Path(importlib.util.find_spec("onnxruntime_genai").origin).parents[1]
    for folder in ours.glob("onnxruntime_genai*"):
        shutil.copytree(folder, site / folder.name)
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--no-index", "--no-deps", "--no-compile"]
    subprocess.run([*pip, *EXTRAS.glob("onnxruntime_genai-*.whl")], check=True, input=b"", capture_output=True)

    checkup = run_in(python, "doctor")

    finding = checkup["findings"][0]
    assert finding["id"] == "provider-not-in-build"
    assert "onnxruntime-genai 0.13.1, onnxruntime-genai-directml 0.13.1" in finding["evidence"]
    assert [test["passed"] for test in checkup["self_tests"]] == [True, False], checkup["self_tests"]
