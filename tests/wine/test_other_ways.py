"""WebGPU as a second way to use a GPU, and what `doctor` says of Windows ML."""

import dataclasses

import pytest
from msgspec.structs import replace

from engine.diagnostics import fixes_for
from engine.diagnostics.self_test import PROMPT
from engine.diagnostics.windows_ml import windows_ml_rows
from engine.providers import DeviceList
from tests.support import case
from tests.wine.machine import DISCRETE, INTEGRATED


@pytest.fixture
def webgpu(monkeypatch):
    monkeypatch.delenv("DMLCHAT_WEBGPU")


def test_each_gpu_is_offered_again_and_the_released_ids_keep_their_meaning(laptop, webgpu):
    found = DeviceList()

    assert [(device.id, device.label) for device in found.usable() if device.is_gpu] == [
        ("gpu:0", INTEGRATED.name),
        ("gpu:1", DISCRETE.name),
        ("webgpu:0", f"{INTEGRATED.name} (WebGPU)"),
        ("webgpu:1", f"{DISCRETE.name} (WebGPU)"),
    ]
    assert found.resolve("auto").id == "gpu:1" and found.resolve(found.resolve("webgpu:1").key).id == "webgpu:1"


async def test_a_model_that_fails_on_directml_is_offered_webgpu(webgpu, service, tiny):
    failed = await service.ask(case(tiny, device="gpu:0", context=64), force=True)

    (fix,) = (each for each in fixes_for(failed, service.devices.devices, service.library) if "WebGPU" in each.label)

    assert service.devices.resolve(fix.device).id == "webgpu:0"


async def test_the_chosen_gpu_runs_the_model_in_fp32_as_the_cpu_does(laptop, webgpu, service, checkpoint):
    """Direct3D 12 has no fp16 under Wine, as on older GPUs. No power preference picks a second discrete GPU."""
    chosen = "webgpu:1"
    laptop.install([DISCRETE, dataclasses.replace(INTEGRATED, integrated=0)])
    service.devices.refresh()
    model = service.library.add(checkpoint, None, "int8", "webgpu", lambda _: None).name

    replies = [
        await service.ask(replace(case(model, PROMPT, device, context=64, max_tokens=2), backend=backend))
        for device, backend in ((chosen, "direct"), (chosen, "genai"), ("cpu", "genai"))
    ]

    assert [reply.text for reply in replies] == [replies[2].text] * 3
    assert [(reply.device.id, reply.device.verified) for reply in replies[:2]] == [(chosen, True)] * 2
    assert "fp32" in replies[0].notices[0] and not replies[1].notices


async def test_doctor_lists_an_npu_and_the_provider_that_may_fit_as_not_usable_yet(laptop, monkeypatch):
    monkeypatch.setenv("RIG_NPU", "Test NPU")

    rows = await windows_ml_rows(DeviceList().devices)

    assert (rows[0].name, rows[0].value) == ("NPU", "Test NPU")
    assert {row.name for row in rows if "cannot use it yet" in row.reason} == {"NPU", "NvTensorRtRtx", "MIGraphX"}
