import asyncio
import itertools
from dataclasses import replace

import psutil
import pytest

from engine.base.errors import UserError
from engine.case import Message
from engine.events import DevicesChanged, GpuMemory, ModelLoaded, ReplyGrew
from engine.inference import supervisor
from engine.models.convert import convert
from engine.prompt.prompter import Prompter
from engine.providers.device_list import DeviceList
from engine.providers.directml import format_luid
from engine.service import Service
from tests.support import case, dmlchat_json, is_gone, until
from tests.support.models import edit_json, smallest_margin
from tests.wine.machine import DISCRETE, INTEGRATED, WARP, cause_access_violation


def decisive_message(folder, history, number):
    """A message whose six greedy tokens each win by more than fp16 can blur, so that a difference is a fault."""
    for attempt in itertools.count():
        message = Message("user", f"Turn {number}.{attempt}")
        if smallest_margin(folder, Prompter(folder).encode([*history, message]), 6) > 0.1:
            return message
    raise AssertionError


async def test_twenty_turns_on_directml_match_the_cpu_across_a_renewal(service, events, model, monkeypatch):
    monkeypatch.setattr(supervisor, "RENEW_DELAY_S", 0)
    messages, first = [], None
    async with Service() as reference:
        for number in range(1, 21):
            messages.append(decisive_message(service.library.find(model).path, messages[-4:], number))
            on_gpu = await service.ask(case(model, messages[-5:], "gpu:0", max_tokens=6, context=256))
            on_cpu = await reference.ask(case(model, messages[-5:], "cpu", max_tokens=6, context=256))

            assert (on_gpu.error, on_gpu.device.provider, on_gpu.device.verified) == (None, "dml", True)
            assert (on_gpu.output_tokens, on_gpu.text) == (6, on_cpu.text), number
            messages.append(Message("assistant", on_gpu.text))
            first = first or psutil.Process(service.host.worker_pid)  # which tells a reused id apart
            if number == supervisor.RENEW_AFTER_GENERATORS:
                await events.wait_for(ModelLoaded, 2)  # with no message waiting

    _, second = events.of(ModelLoaded)
    assert not first.is_running() and not is_gone(second.pid)
    assert len({message.content for message in messages[1::2]}) > 10


def test_ask_names_the_luid_of_wines_own_adapter(model):
    gpu = dmlchat_json("devices")["devices"][0]

    outcome = dmlchat_json("ask", "Hello", "--model", model, "--max-tokens", 2, "--context", 64, "--backend", "genai")

    assert (outcome["device"]["name"], outcome["device"]["provider"]) == (gpu["name"], "dml")
    assert gpu["luid"] in outcome["device"]["evidence"]


def test_gpus_are_listed_with_their_kind_and_auto_prefers_the_discrete_one(laptop):
    found = DeviceList()

    assert [device.kind for device in found.devices] == ["integrated", "discrete", "software", "software", "cpu"]
    auto = found.resolve("auto")
    assert (auto.id, auto.name, auto.memory_bytes, auto.driver) == ("gpu:1", DISCRETE.name, 6 * 2**30, "32.0.15.6576")
    with pytest.raises(UserError, match="software GPU"):
        found.resolve("gpu:2")


async def test_with_only_a_software_adapter_auto_says_that_it_takes_the_cpu(laptop, service, model):
    laptop.install([WARP])

    outcome = await service.ask(case(model, device="auto"))

    assert outcome.device.provider == "cpu" and "No DirectX 12 GPU" in outcome.notices[0]


async def test_only_the_gpu_in_use_is_asked_for_its_memory_and_not_while_idle(laptop, service, events, model):
    await service.ask(case(model, device="gpu:0", max_tokens=2, context=64))
    queries = laptop.queried_gpus()
    await asyncio.sleep(1.5)

    assert set(queries) == {INTEGRATED.name} and laptop.queried_gpus() == queries
    assert events.of(GpuMemory)[-1] == GpuMemory(64 * 2**20, 8 * 2**30)


async def test_the_shared_buffer_is_forced_on(service, checkpoint, tmp_path):
    convert(checkpoint, tmp_path / "dml", "dml", "int4")
    edit_json(tmp_path / "dml" / "genai_config.json", lambda c: c["search"].update(past_present_share_buffer=False))

    outcome = await service.ask(case(tmp_path / "dml", device="gpu:0", max_tokens=3, context=64))

    assert (outcome.error, outcome.output_tokens) == (None, 3)


async def test_a_model_built_for_the_cpu_fails_on_the_gpu_instead_of_moving(laptop, service, tiny):
    outcome = await service.ask(case(tiny, device="auto", context=64), force=True)

    assert (outcome.status, outcome.device.name, outcome.text) == ("error", DISCRETE.name, "")
    assert "80070057" in outcome.error
    assert any(line.source == "onnxruntime" and "DmlFusedNode" in line.text for line in outcome.log), outcome.log


async def test_an_access_violation_is_survived_and_named(service, events, model):
    turn = asyncio.ensure_future(service.ask(case(model, device="gpu:0", max_tokens=None, context=2000)))
    await until(lambda: any(event.text for event in events.of(ReplyGrew)))

    cause_access_violation(events.of(ModelLoaded)[0].pid)
    outcome = await turn

    assert (outcome.status, outcome.stage) == ("crash", "decode") and outcome.text
    assert outcome.exit.name == "0xC0000005 STATUS_ACCESS_VIOLATION"
    assert (await service.ask(case(model, device="gpu:0", max_tokens=2, context=64))).status == "ok"


async def test_a_gpu_that_was_reset_during_sleep_costs_no_message(laptop, service, events, model):
    before = await service.ask(case(model, device="auto", max_tokens=3, context=64))

    laptop.remove_device()
    after = await service.ask(case(model, device="auto", max_tokens=3, context=64))

    assert (after.status, after.text) == ("ok", before.text) and "reset" in after.notices[0]
    assert len(events.of(ModelLoaded)) == 2


async def test_after_a_driver_update_in_mid_reply_devices_are_listed_again_and_the_model_reloads(
    laptop, service, events, model
):
    key = service.devices.resolve("gpu:1").key
    turn = asyncio.ensure_future(service.ask(case(model, device=key, max_tokens=None, context=2000)))
    await events.wait_for(ReplyGrew)

    laptop.install([replace(DISCRETE, luid=0xE005, driver=0x0020_0000_0010_0001), INTEGRATED, WARP])
    laptop.remove_device()
    outcome = await turn

    assert (outcome.status, outcome.device_lost) == ("error", True) and "DXGI_ERROR_DEVICE_HUNG" in outcome.error
    assert events.of(DevicesChanged) and service.devices.resolve(key).driver == "32.0.16.1"
    reloaded = (await events.wait_for(ModelLoaded, 2)).device
    assert (reloaded.name, reloaded.luid) == (DISCRETE.name, format_luid(0xE005))
