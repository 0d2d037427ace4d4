import dataclasses
import json
import shutil
import zipfile

import numpy as np
import onnx.parser
import pytest
from msgspec.structs import replace

from engine.base.errors import UserError
from engine.case import Message
from engine.diagnostics.self_test import PROMPT, TOKENS
from engine.events import GpuMemory, ModelLoaded
from engine.inference.plan import Choice
from engine.inference.planner import Planner
from engine.inference.worker_client import WorkerClient
from engine.lab.bench import Workload, run_bench
from engine.providers.device_list import DeviceList
from engine.providers.webgpu import WebGpu
from engine.runtimes.store import RuntimeStore
from engine.worker import protocol
from tests.reference import cases, encoders
from tests.support import case, dmlchat_json, on
from tests.support.reuse import ask_both_ways, chat_of
from ui.cli import run_command


async def add(service, source, precision="fp32"):
    return (await service.add(source, "cpu", lambda _: None, precision=precision)).name


async def logits_on(service, device, model, file, adapter=None):
    plan = await Planner(service.library, service.devices).plan_for(Choice(model, device, adapter), safety_checks=True)
    worker = WorkerClient(lambda _: None)
    try:
        await worker.load(plan.load, plan.device, service.devices.devices)
        await worker.request(plan.activation, protocol.Activated)
        await worker.request(protocol.Trace(list(cases.TOKENS), 1, {"max_length": 256}, str(file)), protocol.Traced)
    finally:
        worker.kill()
    return np.load(file)[0, cases.KEPT]


@pytest.mark.parametrize(("name", "adapter"), [("llama", "everything"), ("qwen3", None)])
async def test_the_gpu_gives_the_logits_of_transformers_and_peft(service, tmp_path, name, adapter):
    model = await add(service, cases.write_model(tmp_path / "source", name))
    folder = adapter and str(cases.write_adapter(tmp_path / adapter, adapter))

    found = await logits_on(service, "gpu:0", model, tmp_path / "logits.npy", folder)

    np.testing.assert_allclose(found, cases.expected(adapter or name), atol=0.04)


@pytest.mark.parametrize("precision", ["int4", "int8"])
async def test_a_quantised_model_gives_the_cpus_logits_under_an_adapter(service, tmp_path, precision):
    model = await add(service, cases.write_model(tmp_path / "source", "llama"), precision)
    adapter = str(cases.write_adapter(tmp_path / "lora", "everything"))

    found, wanted = [await logits_on(service, d, model, tmp_path / "logits.npy", adapter) for d in ("gpu:0", "cpu")]

    np.testing.assert_allclose(found, wanted, atol=0.15)


async def test_a_chat_has_evidence_and_memory_switches_adapters_and_reuses_its_cache(service, events, tmp_path):
    model = await add(service, cases.write_model(tmp_path / "source", "llama"), "int8")
    adapter = await service.add_adapter(
        str(cases.write_adapter(tmp_path / "lora", "everything")), model, lambda _: None
    )

    plain, adapted, again = [await service.ask(case(model, device="gpu:0", adapter=a)) for a in (None, adapter, None)]
    first = await service.ask(case(model, "long " * 20, "gpu:0"))
    reused, afresh = await ask_both_ways(service, case(model, chat_of("long " * 20, first.text, "More"), "gpu:0"))

    assert (plain.device.id, plain.device.provider, plain.device.verified) == ("gpu:0", "webgpu", True)
    assert plain.text == again.text != adapted.text and adapted.notices == []
    assert reused.text == afresh.text and reused.reused_tokens > 100
    assert len(events.of(ModelLoaded)) == 1
    assert 0 < events.of(GpuMemory)[-1].used_bytes < events.of(GpuMemory)[-1].budget_bytes


async def test_the_worker_is_renewed_only_for_replies_that_need_a_new_generator(service, events, checkpoint):
    """Each leaks its KV cache."""
    model = await add(service, checkpoint)
    texts = [(await service.ask(case(model, f"{turn % 2}", "gpu:0", max_tokens=3))).text for turn in range(10)]
    assert len(events.of(ModelLoaded)) == 1 and texts[:2] == texts[-2:]

    for turn in range(8):
        await service.ask(case(model, device="gpu:0", max_tokens=1, context=64 + turn))

    assert len(events.of(ModelLoaded)) == 2


async def test_a_gpu_without_fp16_runs_the_cpus_conversion(service, checkpoint):
    model = await add(service, checkpoint)
    service.devices.devices[0] = replace(service.devices.devices[0], has_fp16=False)

    outcome = await service.ask(case(model, PROMPT, "gpu:0", max_tokens=TOKENS))

    assert (outcome.status, outcome.device.provider) == ("ok", "webgpu")
    assert not service.library.find(model).path_for("webgpu").exists()


async def test_a_model_whose_checkpoint_is_gone_still_runs(service, checkpoint, tmp_path):
    model = await add(service, shutil.copytree(checkpoint, tmp_path / "source"))
    shutil.rmtree(tmp_path / "source")

    outcome = await service.ask(case(model, PROMPT, "gpu:0", max_tokens=TOKENS))

    assert (outcome.status, outcome.device.provider) == ("ok", "webgpu")


async def test_a_runtime_beside_ours_is_refused_the_gpu_and_auto_means_the_cpu(service, tiny, tmp_path, monkeypatch):
    own = service.runtimes.find(None)
    monkeypatch.setattr(RuntimeStore, "find", lambda *_: dataclasses.replace(own, site=tmp_path))
    service.devices.devices[0] = replace(service.devices.devices[0], kind="discrete")
    planner = Planner(service.library, service.devices)

    target = await planner.find(Choice(str(tiny), "auto"))

    assert target.device.id == "cpu" and "no WebGPU plug-in" in target.notices[0]
    with pytest.raises(UserError, match="no WebGPU plug-in"):
        await planner.find(Choice(str(tiny), "gpu:0"))


async def test_bench_and_the_conversions_leave_out_a_gpu_that_chats_runtime_cannot_use(service, checkpoint):
    service.devices.devices[0] = replace(service.devices.devices[0], kind="discrete")
    assert service.device("auto").id == "gpu:0"
    service.host.options.runtime = "0.13.1"

    model = await service.add(checkpoint, "auto", lambda _: None)
    bench = await run_bench(service.library, service.devices, model.name, None, Workload(), lambda _: None, "0.13.1")

    assert model.path.name == "cpu" and [result.device.id for result in bench.results] == ["cpu"]


def test_devices_marks_the_auto_of_the_release_that_chat_uses(service, monkeypatch, capsys):
    gpu = replace(service.devices.devices[0], kind="discrete")
    monkeypatch.setattr(DeviceList, "_list", lambda _: [gpu, service.devices.devices[-1]])

    def auto():
        assert run_command(["devices", "--json"]) == 0
        return json.loads(capsys.readouterr().out)["auto"]

    assert auto() == "gpu:0"
    service.settings.update(runtime="0.13.1")  # which has no WebGPU plug-in
    assert auto() == "cpu"


async def test_one_worker_runs_graph_after_graph_for_the_lab(tmp_path):
    graph = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 14]> g (float[2] x) => (float[2] y) {y = Neg(x)}'
    )
    onnx.save(graph, tmp_path / "g.onnx")
    np.savez(tmp_path / "x.npz", np.array([1, -2], np.float32))
    model, feeds, results = (str(tmp_path / name) for name in ("g.onnx", "x.npz", "y.npz"))
    worker = WorkerClient(lambda _: None)
    try:
        for level in protocol.OPTIMIZATIONS["none"], protocol.OPTIMIZATIONS["all"]:
            request = protocol.RunGraph(
                model, str(tmp_path), WebGpu().binding(DeviceList().resolve("gpu:0")), level, ["x"], feeds, results
            )
            await worker.request(request, protocol.GraphRan)
    finally:
        worker.kill()

    assert np.load(results)["arr_0"].tolist() == [-1, 2]


def test_the_gpu_can_be_switched_off(monkeypatch):
    assert [device.provider for device in DeviceList().devices][-2:] == ["webgpu", "cpu"]
    monkeypatch.setenv("DMLCHAT_WEBGPU", "0")

    assert [device.id for device in DeviceList().devices] == ["cpu"]


def test_doctor_holds_the_gpu_to_the_cpus_tokens():
    checkup = dmlchat_json("doctor")

    assert checkup["findings"] == []
    assert next(t for t in checkup["self_tests"] if t["device"] == "gpu:0")["result"].startswith("The same")


def test_a_report_repeats_the_run_on_the_gpu(checkpoint, tmp_path):
    name = dmlchat_json("models", "add", checkpoint, "--device", "gpu:0")["name"]
    dmlchat_json("ask", "Hello", "--model", name, "--device", "gpu:0", "--max-tokens", 2)

    dmlchat_json("report", "--out", tmp_path / "report.zip")

    rerun = json.loads(zipfile.ZipFile(tmp_path / "report.zip").read("report.json"))["rerun"]
    assert (rerun["status"], rerun["device"]["provider"]) == ("ok", "webgpu")
    assert rerun["nodes"]["WebGpuExecutionProvider"] > 0


async def test_embeddings_on_the_gpu_are_transformers(service, tmp_path):
    name = await add(service, encoders.write_encoder(tmp_path / "encoder"))
    texts = [Message("user", text) for text in encoders.TEXTS]

    outcome = await service.embedder.run(on("auto", case(name, texts, device="gpu:0", task="embed")))

    assert outcome.device.provider == "webgpu" and abs(outcome.embeddings - encoders.expected("bert")).max() < 0.001
