import itertools

import pytest

from engine.case import Message
from engine.events import AdapterInUse, ModelLoaded
from engine.models.convert import convert
from engine.models.folder import open_folder
from engine.models.lora import mounting
from engine.prompt.prompter import Prompter
from engine.providers.device_list import DeviceList
from engine.providers.directml import DirectML
from engine.service import Service
from tests.reference import cases
from tests.support import case
from tests.support.models import smallest_margin

KINDS = ("q-and-v", "everything")


def decisive_prompt(folder, mount=None):
    """One whose four greedy tokens each win by more than fp16 can blur."""
    prompts, prompter = (f"Prompt {number}" for number in itertools.count()), Prompter(folder)
    return next(p for p in prompts if smallest_margin(folder, prompter.encode([Message("user", p)]), 4, mount) > 0.15)


@pytest.fixture
async def expected(service, model, home, tmp_path):
    """For each adapter, and None: a prompt, and the CPU's reply to it."""
    for kind in KINDS:
        await service.add_adapter(str(cases.write_adapter(tmp_path / kind, kind)), model, lambda _: None)
    found, mounter, replies = service.library.find(model), mounting.Mounter(service.adapters, tmp_path / "cache"), {}
    async with Service() as reference:
        for name in None, *KINDS:
            prompt = decisive_prompt(found.path, mounter.mount(found, open_folder(found.path), "cpu", name, False))
            replies[name] = prompt, (await reference.ask(case(model, prompt, adapter=name, max_tokens=4))).text
            assert name is None or replies[name][1] != (await reference.ask(case(model, prompt, max_tokens=4))).text
    return replies


async def ask_in_turn(service, model, expected, order):
    for name in order:
        outcome = await service.ask(case(model, expected[name][0], "gpu:0", adapter=name, max_tokens=4, context=64))
        assert (outcome.error, outcome.adapter, outcome.text) == (None, name, expected[name][1])
        assert outcome.device.provider == "dml"
    return outcome


@pytest.mark.parametrize(("constants", "loads"), [("", 1), ("1", 5)], ids=["switchable", "constants"])
async def test_switching_on_directml_gives_the_cpus_tokens(
    service, events, model, expected, monkeypatch, constants, loads
):
    monkeypatch.setenv("DMLCHAT_LORA_CONSTANTS", constants)

    await ask_in_turn(service, model, expected, [None, *KINDS, None, KINDS[0]])

    assert len(events.of(ModelLoaded)) == loads
    assert events.of(AdapterInUse)[-1] == AdapterInUse(KINDS[0], as_constants=bool(constants))


@pytest.mark.parametrize("fault", ["ignored", "refused"])
async def test_an_adapter_that_the_gpu_does_not_take_is_loaded_as_constants(
    service, events, model, expected, monkeypatch, fault
):
    write = mounting.write_container
    faults = {
        "ignored": lambda tensors: write({k: 0 * v for k, v in tensors.items()}),
        "refused": lambda _: b"nonsense",
    }
    monkeypatch.setattr(mounting, "write_container", faults[fault])

    outcome = await ask_in_turn(service, model, expected, [KINDS[0]])

    assert "did not take a switchable adapter" in outcome.notices[0]
    assert events.of(AdapterInUse) == [AdapterInUse(KINDS[0], as_constants=True)]


async def test_an_fp16_graph_with_adapter_defaults_does_not_crash_the_cpu_provider(service, checkpoint, tmp_path):
    convert(checkpoint, tmp_path / "fp16", "dml", "fp32")

    outcome = await service.ask(case(tmp_path / "fp16", adapter=str(cases.write_adapter(tmp_path / "a", "everything"))))

    assert (outcome.status, outcome.adapter) == ("ok", "a")


@pytest.mark.parametrize("family", ["llama3-rope", "mistral", "qwen2-yarn", "qwen3"])
async def test_each_family_gives_the_cpus_tokens_on_directml(service, tmp_path, family):
    model = await service.add(cases.write_model(tmp_path / family, family), "cpu", lambda _: None, precision="fp32")
    prompt = decisive_prompt(model.path)

    on_cpu, on_gpu = [
        await service.ask(case(model.name, prompt, d, max_tokens=4, context=64)) for d in ("cpu", "gpu:0")
    ]

    assert (on_gpu.error, on_gpu.device.provider, on_gpu.text) == (None, "dml", on_cpu.text)


def test_an_integrated_gpus_budget_includes_shared_memory(laptop):
    assert [DirectML().budget_bytes(device, None) >> 30 for device in DeviceList().devices[:2]] == [8 + 8, 6]
