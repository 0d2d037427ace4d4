"""Probe and compare on the CPU. tests/wine/test_lab.py has the failures that need DirectML."""

import shutil

import numpy as np
import onnx
import pytest
from onnx import helper

from engine.base.errors import UserError
from engine.inference.plan import Choice
from engine.lab.compare import compare_with_cpu
from engine.lab.graphs.departure import WRONG_FROM, relative_error
from engine.lab.graphs.feeds import for_prompt, made_up
from engine.lab.graphs.graph import open_graph
from engine.lab.graphs.rewrites import with_flat_matmuls, with_spelled_out_norms
from engine.lab.graphs.runs import GraphRunner
from engine.lab.probe import Prober
from tests.support import dmlchat_json
from tests.support.graphs import (
    add_overflow,
    fuse_norms,
    stored_in_fp16,
    write_graph,
    write_long_chain,
    write_loud_model,
)


@pytest.fixture
async def runner(job):
    async with GraphRunner(job) as made:
        yield made


def test_the_failing_node_is_cut_out_of_200_in_any_order(tmp_path):
    middle = [helper.make_node("Gather", ["in", "rows"], ["out"], axis=0)]
    path = write_long_chain(tmp_path / "a model.onnx", middle, {"rows": np.array([2])})
    model = onnx.load(path)
    model.graph.node.reverse()
    onnx.save(model, path)

    found = dmlchat_json("probe", path, "--device", "cpu", "--out", tmp_path / "out", status=1)
    again = dmlchat_json("probe", found["repro"], "--device", "cpu", "--out", tmp_path / "again", status=1)
    sound = dmlchat_json("probe", path, "--device", "cpu", "--dim", "batch=3")

    assert (found["status"], found["node"], found["op_type"]) == ("error", "out", "Gather")
    assert found["trials"][0]["result"].startswith("error in the run")
    assert found["input_shapes"] == {"in": [1, 3, 2, 4, 8], "rows": [1]}
    assert len(onnx.load(found["repro"]).graph.node) == 1 and "out of data bounds" in again["error"]
    assert (sound["status"], sound["repro"], len(sound["trials"])) == ("ok", None, 4)


async def test_a_probe_writes_no_model_into_the_library(job, home, tmp_path):
    middle = [helper.make_node("Gather", ["in", "rows"], ["out"], axis=0)]
    path = write_long_chain(tmp_path / "m.onnx", middle, {"rows": np.array([2])})

    with pytest.raises(UserError, match="DML Chat's own data"):
        await Prober(job, job.devices.resolve("cpu")).run(path, home / "models" / "out", {})

    assert not list(home.glob("models/**/*.onnx"))


async def test_an_overflow_is_traced_to_its_node_through_external_weights(job, tmp_path):
    middle = [
        helper.make_node("Exp", ["in"], ["positive"]),
        helper.make_node("MatMul", ["positive", "w"], ["big"], "grow"),
        *stored_in_fp16("big", "kept"),
        helper.make_node("Sin", ["kept"], ["out"]),
    ]
    constants, saving = (
        {"w": np.full((8, 8), 60000, np.float16), "reversed": np.arange(8)[::-1]},
        {"save_as_external_data": True, "size_threshold": 100},
    )
    path = write_long_chain(tmp_path / "m.onnx", middle, constants, 30, 20, np.float16, **saving)

    found = await Prober(job, job.devices.resolve("cpu")).run(path, tmp_path / "out", {})

    assert (found.status, found.node) == ("wrong", "grow") and "fp16 overflows" in found.error
    onnx.checker.check_model(found.repro, full_check=True)


async def test_a_flattened_matmul_computes_the_same(runner, tmp_path):
    five = (2, 3, 2, 4, 8)
    others = [(2, 3, 2, 8, 5), (2, 1, 2, 8, 5), (1, 3, 1, 8, 5), (2, 8, 5), (8, 5), (8,), (3, 1, 3, 1, 8, 5)]
    for a, b in [*((five, other) for other in others), ((4,), five), ((5, 4), five)]:
        inputs = {"a": ["free", *a[1:]], "b": b}
        graph = open_graph(write_graph(tmp_path / "m.onnx", [helper.make_node("MatMul", "ab", "y")], inputs, opset=11))
        feeds = made_up(graph, {"free": a[0]})

        flat, count = with_flat_matmuls(graph, {"a": len(a), "b": len(b)})

        assert count == 1
        np.testing.assert_allclose((await runner.reference(flat, feeds)).tensors["y"], feeds["a"] @ feeds["b"], 1e-5)


async def test_spelled_out_norms_compute_the_same(runner, tmp_path):
    fused = open_graph(fuse_norms(write_loud_model(tmp_path / "m")) / "model.onnx")
    feeds = for_prompt(fused, list(range(40, 50)))

    plain, count = with_spelled_out_norms(fused)

    before, after = [(await runner.reference(graph, feeds)).tensors["logits"] for graph in (fused, plain)]
    assert count == 5 and not [node for node in plain.nodes if "LayerNorm" in node.op_type]
    assert relative_error(after, before) < 1e-4 and before.std() > 0.1


async def test_compare_passes_a_sound_model_and_names_an_overflow(job, tiny, tmp_path):
    sound = await compare_with_cpu(job, Choice(str(tiny), "cpu"))
    broken = await compare_with_cpu(job, Choice(str(add_overflow(write_loud_model(tmp_path / "m"))), "cpu"))

    assert (sound.status, sound.agreement, sound.tokens, sound.first_difference) == ("ok", 1.0, 24, None)
    assert (broken.status, broken.node, broken.overflow, broken.repairable) == ("wrong", "/extra/Grow", True, False)
    assert broken.agreement < 0.5 and broken.nan + broken.infinite > 0 and broken.first_difference.position == 0


def test_rounding_and_masks_are_not_wrong_but_one_bad_row_is():
    expected = np.random.default_rng(0).normal(size=(200, 64)).astype(np.float32)
    one_bad = expected * (np.arange(200) != 7)[:, None]

    assert (
        relative_error(expected.astype(np.float16), expected) < 0.01 and relative_error(one_bad, expected) > WRONG_FROM
    )
    assert relative_error(np.array([1, -np.inf], np.float16), np.array([1, -2 * 65504.0])) == 0
    assert relative_error(np.array([1, -np.inf], np.float16), np.array([1, -90000.0])) == np.inf


def test_files_that_cannot_be_probed_say_why(tmp_path, tiny):
    def written(nodes=None, shape=(1,)):
        return write_graph(tmp_path / "m.onnx", nodes or [helper.make_node("Abs", "x", "y")], {"x": shape})

    def escaping():
        model = onnx.load(tiny / "model.onnx", load_external_data=False)
        next(t for t in model.graph.initializer if t.external_data).external_data[0].value = "../secret"
        (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
        return tmp_path / "m.onnx"

    for make, words in (
        (lambda: tmp_path / "none.onnx", "There is no file"),
        (lambda: tiny / "tokenizer.json", "not an ONNX model"),
        (lambda: shutil.copy(tiny / "model.onnx", tmp_path / "alone.onnx"), "model.onnx.data, which is missing"),
        (escaping, "outside its folder"),
        (lambda: written([helper.make_node("Add", "xy", "z"), helper.make_node("Abs", "z", "y")]), "a cycle"),
        (lambda: written(shape=(10**6, 10**6)), "pass the limit"),
    ):
        with pytest.raises(UserError, match=words):
            made_up(open_graph(make()), {})
