"""WebGPU as a second way to use a GPU, and what `doctor` says of Windows ML."""

import pytest

from engine.diagnostics import fixes_for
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


async def test_a_model_that_fails_on_directml_is_offered_webgpu_and_runs_there(webgpu, service, tiny):
    failed = await service.ask(case(tiny, device="gpu:0", context=64), force=True)

    (fix,) = (each for each in fixes_for(failed, service.devices.devices, service.library) if "WebGPU" in each.label)
    outcome = await service.ask(case(tiny, device=fix.device, context=64, max_tokens=3))

    assert (outcome.status, outcome.device.id, outcome.device.verified) == ("ok", "webgpu:0", True)


async def test_a_gpu_without_fp16_gets_the_model_in_fp32_and_matches_the_cpu(webgpu, service, model):
    """Direct3D 12 has no fp16 under Wine, as on a GeForce GTX 10."""
    replies = [
        await service.ask(case(model, device=device, backend="direct", context=64, max_tokens=4))
        for device in ("webgpu:0", "webgpu:0", "cpu")
    ]

    assert [reply.text for reply in replies] == [replies[2].text] * 3 and replies[0].device.provider == "webgpu"
    assert "fp32" in replies[0].notices[0] and not replies[1].notices


async def test_doctor_lists_an_npu_and_the_provider_that_may_fit_as_not_usable_yet(laptop, monkeypatch):
    monkeypatch.setenv("RIG_NPU", "Test NPU")

    rows = await windows_ml_rows(DeviceList().devices)

    assert (rows[0].name, rows[0].value) == ("NPU", "Test NPU")
    assert {row.name for row in rows if "cannot use it yet" in row.reason} == {"NPU", "NvTensorRtRtx", "MIGraphX"}
