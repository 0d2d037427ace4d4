"""The public failures of DirectML, with no fault injected."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper

from engine.case import BareGraph, Outcome
from engine.diagnostics.report_files import render_report
from engine.graphs.feeds import made_up
from engine.graphs.graph import open_graph
from engine.graphs.runs import GraphRunner
from engine.inference.plan import Choice
from engine.lab.bisect import Bisector
from engine.lab.compare import compare_with_cpu
from engine.lab.matrix import plan_cells, run_matrix
from engine.lab.probe import Prober, graph_case
from engine.lab.repro import write_repro
from engine.models.tiny import write_tiny_checkpoint
from tests.support import ROOT, case, until
from tests.support.graphs import add_overflow, fuse_norms, write_graph, write_long_chain, write_loud_model
from tests.wine.machine import DISCRETE, INTEGRATED, long_test
from ui.desktop.lab import verdict


async def test_probe_finds_and_repairs_the_five_dimensional_matmul(service, job, tmp_path):
    weights = {"w": np.random.default_rng(0).normal(0, 0.4, (1, 3, 1, 8, 8)).astype(np.float32)}
    middle, gpu = [helper.make_node("MatMul", ["in", "w"], ["out"])], job.devices.resolve("gpu:0")
    path = write_long_chain(tmp_path / "m.onnx", middle, weights, save_as_external_data=True, size_threshold=500)

    found = await Prober(job, graph_case(path, "gpu:0")).run(tmp_path / "out", {})
    report = render_report(await service.report(service.run_to_report(), print), include_prompts=False)

    assert (found.status, found.node, found.op_type) == ("error", "out", "MatMul")
    assert [trial.status for trial in found.trials] == ["error"] * 4 + ["ok"]
    assert [node.op_type for node in onnx.load(found.repro).graph.node] == ["MatMul"]
    assert all(part in report["issue.md"] for part in (b"TensorValidator.h", b"bytes.fromhex", b"DirectML.dll 1.15.4"))
    alone = subprocess.run([sys.executable, "-"], input=report["repro.py"], capture_output=True)
    assert b"80070057" in alone.stderr.replace(b"\0", b"")
    original, repro, repaired = (open_graph(tmp_path / name) for name in (path, found.repro, found.repaired))
    feeds = made_up(original, {"batch": 3})  # not the size that it was repaired at
    async with GraphRunner(job.devices, job) as runner:
        assert "80070057" in (await runner.run(repro, made_up(repro, {}), gpu, "all")).outcome.error
        seen, expected = await runner.run(repaired, feeds, gpu, "all"), await runner.reference(original, feeds)
    np.testing.assert_allclose(seen.tensors["y"], expected.tensors["y"], atol=1e-5)


async def test_probe_blames_no_node_for_an_image_that_is_smaller_than_its_pooling_window(job, tmp_path):
    nodes = [helper.make_node("MaxPool", "x", "y", "pool", kernel_shape=[9, 9], strides=[9, 9])]
    path = write_graph(tmp_path / "m.onnx", nodes, {"x": [1, 3, "?", "?"]})

    guessed = await Prober(job, graph_case(path, "gpu:0")).run(tmp_path, {})

    assert (guessed.status, guessed.node) == ("ok", None) and "1x3x8x8" in guessed.passed_over


async def test_probe_sees_pixels_overflow_only_with_real_inputs(job, tmp_path):
    np.savez(tmp_path / "pixels.npz", x=np.full((1, 3, 8, 8), 200))
    path, setup = ROOT / "tests/samples/lab/overflows-on-pixels.onnx", BareGraph(inputs=str(tmp_path / "pixels.npz"))

    found = await Prober(job, graph_case(path, "gpu:0", setup=setup)).run(tmp_path, {})

    assert (found.status, found.node) == ("wrong", "double") and "infinity where the CPU gives 282.8" in found.trials[
        0
    ].result


@pytest.mark.timeout(400)
@long_test
async def test_only_one_release_dies_in_the_generators_constructor(service, job, tmp_path):
    write_tiny_checkpoint(source := tmp_path / "even", extra_tokens=["zz"], max_position_embeddings=4096)
    plain = case(
        (await service.add(source, "gpu:0", print, precision="fp32")).name, device="gpu:0", context=4096, max_tokens=3
    )

    found = await Bisector(job, plain).run("0.4.0", "0.6.0")
    await run_matrix(job, plain, cells := plan_cells(job, plain, ["0.6.0", "0.7.0"], [], {"share_buffer": ["off"]}))

    assert [(each.span, each.result) for each in found.ranges] == [
        ("0.4.0 to 0.5.0", "ok"),
        ("0.5.1", "crash in generator: 0xC0000005 STATUS_ACCESS_VIOLATION"),
        ("0.5.2 to 0.6.0", "ok"),
    ]
    assert [(c.kind, c.blame) for c in found.changes] == [
        ("broke", "onnxruntime-genai"),
        ("fixed", "onnxruntime-genai"),
    ]
    assert "shape verification failed" in cells[0].outcome.error and cells[0].outcome.stage == "decode"
    assert "Graph capture is not supported" in cells[1].outcome.error and cells[1].outcome.stage == "generator"


async def test_compare_names_the_node_that_overflows(job, tmp_path):
    found = await compare_with_cpu(job, Choice(str(add_overflow(write_loud_model(tmp_path / "m"))), "gpu:0"), steps=4)

    assert (found.status, found.node, found.overflow, found.repairable) == ("wrong", "/extra/Grow", True, False)


@pytest.mark.timeout(300)
@long_test
async def test_chat_notices_fused_norms_and_the_offered_repair_passes(open_window, tmp_path, monkeypatch):
    monkeypatch.setattr(verdict, "QUIET_MS", 50)
    window = await open_window()
    row, pane = window.side.comparison, window.lab.compare
    window.controller.add(fuse_norms(write_loud_model(tmp_path / "fused")))
    await until(lambda: row.title.text() == "Differs from the CPU", 120)

    row._quiet.setInterval(10**6)
    row.why.click()
    await until(lambda: pane.repair and not window.lab.bench.is_busy, 120)
    found = pane.result
    pane.repair.click()
    await until(lambda: not window.lab.bench.is_busy, 120)

    assert (found.op_type, found.overflow) == ("SkipSimplifiedLayerNormalization", True) and found.agreement < 0.5
    assert (pane.result.status, pane.result.model) == ("ok", window.controller.model) and pane.result.agreement > 0.9
    window.controller.select(model="fused")  # its verdict is remembered
    await until(lambda: row.title.text() == "Differs from the CPU" and row.isVisibleTo(window.side), 60)


async def test_on_a_hybrid_laptop_a_graph_and_a_repro_script_run_on_the_chosen_gpu(laptop, job, model, tmp_path):
    laptop.install([DISCRETE, INTEGRATED])  # which plain ONNX Runtime numbers the other way round
    job.devices.refresh(force=True)
    graph = open_graph(write_long_chain(tmp_path / "m.onnx", [helper.make_node("Neg", ["in"], ["out"])], {}, 4, 2))
    async with GraphRunner(job.devices, job) as runner:  # it raises an error if DirectML is given another GPU
        runs = [await runner.run(graph, made_up(graph, {}), job.devices.resolve(f"gpu:{n}"), "all") for n in (0, 1)]

    said = await write_repro(job, case(model, device="gpu:1", max_tokens=1, context=32), Outcome(), tmp_path / "r.py")

    assert all(run.ok for run in runs) and "does NOT fail" in said
    script = (tmp_path / "r.py").read_text().partition("os.chdir(MODEL)")[0]
    exec(script.replace("faulthandler.enable()", ""), names := {"__file__": "r.py"})
    assert f"find_gpu({INTEGRATED.name!r})" in (tmp_path / "r.py").read_text()
    assert [names["find_gpu"](gpu.name)[1] for gpu in (INTEGRATED, DISCRETE)] == ["0:106497", "-2147483647:-1879003134"]
