"""Graphs, their rewrites, and compare on the CPU. tests/wine/test_lab.py has the failures that need DirectML."""

import shutil

import numpy as np
import onnx
import pytest
from onnx import helper

from engine.base.errors import UserError
from engine.case import WRONG_FROM
from engine.graphs.departure import describe, relative_error
from engine.graphs.feeds import for_prompt, made_up
from engine.graphs.graph import open_graph
from engine.graphs.rewrites import with_flat_matmuls, with_spelled_out_norms
from engine.graphs.runs import GraphRunner
from engine.inference.plan import Choice
from engine.lab.compare import compare_with_cpu
from tests.support.graphs import (
    add_overflow,
    fuse_norms,
    write_graph,
    write_loud_model,
)


@pytest.fixture
async def runner(job):
    async with GraphRunner(job.devices, job) as made:
        yield made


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


def test_a_small_error_and_a_wrong_shape_are_described_as_they_are():
    assert "off by 0.2% of" in describe(np.full(4, 1.002), np.ones(4), {})[0]
    assert "has the shape [3] where the CPU gives [4]" in describe(np.ones(3), np.ones(4), {})[0]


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
